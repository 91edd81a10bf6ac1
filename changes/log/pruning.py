"""Deletes the events that retention no longer serves."""

from collections.abc import Iterator
from itertools import chain

from django.db import transaction

from changes.feeds import Feed, registry
from changes.log import numbering, reading
from changes.models import Event, Head, ScopeEntry
from changes.recovery import epochs
from changes.utils.chunks import CHUNK


def prune(feed: Feed) -> Iterator[int]:
    """Number the feed's backlog, then delete in short transactions, yielding the size of each."""
    # With no reader and no upkeep, nothing else empties the outbox.
    while numbering.try_number(feed):
        pass
    floor = reading.peek(feed).floor
    expired = Event.objects.filter(feed=feed.name, position__lte=floor).order_by("position")
    while expired.exists():
        # The floor moves with the delete, or a reader would be served the gap.
        with transaction.atomic():
            [head] = epochs.lock_heads(feed.name)
            if not (rows := list(expired.values_list("position", "tag", "scope_keys")[:CHUNK])):
                return
            last, tag, _ = rows[-1]
            keys = set(chain.from_iterable(keys.split() for *_, keys in rows))
            ScopeEntry.objects.filter(key__in=keys, position__lte=last).delete()
            expired.filter(position__range=(rows[0][0], last)).delete()
            Head.objects.filter(pk=head.pk).update(pruned=last, pruned_tag=tag)
        yield len(rows)


def prune_all() -> int:
    return sum(sum(prune(feed)) for feed in registry.values() if feed.retention)
