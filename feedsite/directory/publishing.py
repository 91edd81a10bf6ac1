"""Which binding the public is told of for a name, and with which bundle and sequence."""

import json

from django.db.models import Case, Max, QuerySet, When

from changes.conf import conf
from changes.errors import Refusal
from changes.models import Epoch, Head
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.times import microseconds_of
from feedsite.directory.actions.ownership import owner_of
from feedsite.directory.feeds import feed
from feedsite.directory.models import Binding, Placeholder
from feedsite.directory.spiffe import names
from feedsite.trust import placeholder
from feedsite.trust.formats import Document
from feedsite.trust.serving import served_keys

ACTIVE_FIRST = Case(When(state=Binding.State.ACTIVE, then=0), default=1)
# An owner's longer hint would let a suspension go unnoticed for that long.
REFRESH_SECONDS = 300
# Raise it when a release serves other keys for the same binding, so that every sequence rises.
SEQUENCE_OFFSET = 1


def current_epoch() -> Epoch:
    return epochs.current(feed.name)


def is_public(binding: Binding) -> bool:
    return _published(binding.trust_domain, current_epoch()).filter(pk=binding.pk).exists()


def latest(name: str, epoch: Epoch) -> Binding:
    """The active one, or else the one that changed last."""
    if binding := _published(names.normalize(name), epoch).first():
        return binding
    raise Refusal("No binding is published for this name.", code="not_found", status=404)


def resolve(name: str, epoch: Epoch) -> Binding:
    """With none active, a former owner's changes must not make it look like the present one."""
    binding = latest(name, epoch)
    if binding.state != Binding.State.ACTIVE and (owner := owner_of(binding.trust_domain)):
        theirs = _published(binding.trust_domain, epoch).filter(organization=owner.organization_id)
        return theirs.first() or binding
    return binding


def _published(name: str, epoch: Epoch) -> QuerySet[Binding]:
    found = Binding.objects.filter(trust_domain=name, version__gt=0).order_by(ACTIVE_FIRST, "-turn")
    return found if is_test_node(epoch) else found.filter(is_test=False)


def is_test_node(epoch: Epoch) -> bool:
    return bool(epoch.serves_test_events and conf.SERVE_TEST_EVENTS)


def served_bundle(binding: Binding, epoch: Epoch, *, with_wit: bool) -> Document:
    stored = json.loads(binding.bundle) if binding.state == Binding.State.ACTIVE else {"keys": []}
    hint = stored.get("spiffe_refresh_hint") or REFRESH_SECONDS
    return {
        "keys": served_keys(stored["keys"], own_placeholder, with_wit=with_wit),
        "spiffe_refresh_hint": min(hint, REFRESH_SECONDS),
        "spiffe_sequence": max(binding.turn, _past_lost_turns(epoch)) + SEQUENCE_OFFSET,
    }


def own_placeholder() -> Document:
    if_missing = {"key": lambda: json.dumps(placeholder.generate())}
    stored, _ = Placeholder.objects.get_or_create(pk=1, defaults=if_missing)
    key: Document = json.loads(stored.key)
    return key


def next_turn(name: str) -> int:
    """Turns keep pace with the feed's positions, which no restore hands out again."""
    last = Binding.objects.filter(trust_domain=name).aggregate(last=Max("turn"))["last"]
    head = Head.objects.get(feed=feed.name).position
    return int(max(last, head, sql.clock(), _past_lost_turns(current_epoch()))) + 1


def _past_lost_turns(epoch: Epoch) -> int:
    [(reserved,)] = sql.run("SELECT reserved FROM changes_head WHERE feed = %s", [feed.name])
    return int(max(reserved + 1, microseconds_of(epoch.started_at)))
