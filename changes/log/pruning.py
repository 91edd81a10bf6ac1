"""Deletes the events that retention no longer serves."""

from collections.abc import Iterator
from itertools import chain

from django.db import transaction
from django.db.models import Q

from changes.feeds import Feed, registry
from changes.log import heads, numbering, reading
from changes.models import Context, Event, ScopeEntry
from changes.pipeline import latest
from changes.recovery import epochs
from changes.utils.chunks import CHUNK


def prune(feed: Feed) -> Iterator[int]:
    """Number the feed's backlog, then delete in short transactions, yielding the size of each."""
    # With no reader and no upkeep, nothing else empties the outbox.
    while numbering.try_number(feed):
        pass
    floor = reading.peek(feed).floor
    expired = Event.objects.filter(feed=feed.name, position__lte=floor).order_by("position")
    while rows := list(expired.values_list("position", "tag", "scope_keys")[:CHUNK]):
        (first, _, _), (last, tag, _) = rows[0], rows[-1]
        keys = set(chain.from_iterable(keys.split() for *_, keys in rows))
        # The floor moves with the delete, or a reader would be served the gap.
        with transaction.atomic():
            epochs.lock_heads(feed.name)
            # Another process may have pruned these meanwhile, or a restore have replaced them.
            if not expired.filter(position=last, tag=tag).exists():
                continue
            latest.copy_events(feed.name, Q(place__range=(first, last)))
            ScopeEntry.objects.filter(key__in=keys, position__lte=last).delete()
            expired.filter(position__range=(first, last)).delete()
            Context.objects.filter(feed=feed.name, last__lte=last).delete()
            heads.revise(feed.name, pruned=last, pruned_tag=tag)
        yield len(rows)


def prune_all() -> int:
    return sum(sum(prune(feed)) for feed in registry.values() if feed.retention)
