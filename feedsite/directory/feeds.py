"""The feed behind /v1/changes."""

from django.conf import settings
from rest_framework.permissions import AllowAny

from changes.errors import UntrackedWrite
from changes.feeds import Change, Feed
from changes.models import Audience
from changes.views import FeedView
from feedsite.directory.models import Binding, Claim, Delegation
from feedsite.directory.presenting import public_binding, public_grant

# For a baseline, which has only a record's state to go by.
EVENT_FOR_STATE = {
    ("claim", "pending"): "requested",
    ("delegation", "active"): "granted",
    ("binding", "pending"): "registered",
    ("binding", "active"): "activated",
}


class DirectoryFeedView(FeedView):
    throttle_scope = "directory reads"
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


@feed.track(Claim, exact=True)
def describe_claim(claim: Claim, change: str) -> Change:
    return Change(
        _event(claim, change),
        data=public_grant(claim),
        subject={"domain": claim.domain},
        audience=Audience.PUBLIC if claim.verified_by else Audience.PRIVATE,
    )


@feed.track(Delegation, exact=True)
def describe_delegation(delegation: Delegation, change: str) -> Change:
    subject = {"domain": delegation.domain}
    return Change(_event(delegation, change), data=public_grant(delegation), subject=subject)


@feed.track(Binding, exact=True)
def describe_binding(binding: Binding, change: str) -> Change:
    audience = Audience.TEST if binding.is_test else Audience.PUBLIC
    return Change(
        _event(binding, change),
        data=public_binding(binding),
        subject={"trust_domain": binding.trust_domain},
        audience=audience if binding.version else Audience.PRIVATE,
    )


def _event(record: Claim | Delegation | Binding, change: str) -> str:
    kind = str(record._meta.model_name)
    if record.event:
        return record.event
    if change != "created":
        raise UntrackedWrite(f"A {kind} can be changed only by the directory's actions.")
    return f"{kind}.{EVENT_FOR_STATE.get((kind, record.state), record.state)}"
