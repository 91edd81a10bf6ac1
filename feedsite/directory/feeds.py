"""The feed behind /v1/changes."""

from functools import partial

from django.conf import settings
from rest_framework.permissions import AllowAny

from changes.errors import UntrackedWrite
from changes.feeds import Change, Feed
from changes.models import Audience
from changes.views import FeedView
from feedsite.directory.models import Binding, Claim, Delegation, Record
from feedsite.directory.presenting import public_binding, public_grant

# Where an event is not named after the state that it leads to.
EVENT_FOR_STATE = {
    ("claim", "pending"): "requested",
    ("delegation", "active"): "granted",
    ("binding", "pending"): "registered",
    ("binding", "active"): "activated",
}


class DirectoryFeedView(FeedView):
    throttle_scope = "directory reads"
    now = None
    takes_several_scopes = False
    cache_control = "public, max-age=10"
    resync = "Re-resolve every trust domain you depend on, then resume from next_cursor"

    def label(self, scope_key: str | None) -> str:
        return ""


feed = Feed(
    "directory",
    retention=settings.DIRECTORY_RETENTION,
    permission_classes=[AllowAny],
    view=DirectoryFeedView,
)
track = partial(feed.track, exact=True, in_transaction=True)


@track(Claim, fields=("organization", "domain", "state", "verified_by"))
def describe_claim(claim: Claim, change: str, previous: Claim | None) -> Change:
    _keep_name(claim, change, previous, "domain")
    return Change(
        _event(claim),
        data=public_grant(claim),
        subject={"domain": claim.domain},
        audience=Audience.PUBLIC if claim.verified_by else Audience.PRIVATE,
    )


@track(Delegation, fields=("organization", "domain", "state"))
def describe_delegation(delegation: Delegation, change: str, previous: Delegation | None) -> Change:
    _keep_name(delegation, change, previous, "domain")
    subject = {"domain": delegation.domain}
    return Change(_event(delegation), data=public_grant(delegation), subject=subject)


@track(
    Binding,
    fields=("organization", "trust_domain", "state", "is_test", "version", "bundle_sha256"),
)
def describe_binding(binding: Binding, change: str, previous: Binding | None) -> Change:
    _keep_name(binding, change, previous, "trust_domain")
    stayed = previous and previous.state == binding.state != Binding.State.REVOKED
    audience = Audience.TEST if binding.is_test else Audience.PUBLIC
    return Change(
        "binding.updated" if stayed else _event(binding),
        data=public_binding(binding),
        subject={"trust_domain": binding.trust_domain},
        audience=audience if binding.version else Audience.PRIVATE,
    )


def _event(record: Claim | Delegation | Binding) -> str:
    kind = str(record._meta.model_name)
    return f"{kind}.{EVENT_FOR_STATE.get((kind, record.state), record.state)}"


def _keep_name(record: Record, change: str, previous: Record | None, name: str) -> None:
    """No event type could tell those who rely on the old name."""
    if change == "deleted" or (previous and getattr(previous, name) != getattr(record, name)):
        kind = record._meta.model_name
        raise UntrackedWrite(f"A {kind} cannot be deleted or renamed. Revoke it instead.")
