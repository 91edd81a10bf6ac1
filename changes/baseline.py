"""Gives a "created" event to each stored record that has none."""

from collections.abc import Iterator

from django.db import transaction

from changes import log
from changes.feeds import Feed, Source
from changes.models import Event

CHUNK = 1000


def baseline(feed: Feed) -> Iterator[tuple[int, int]]:
    """Work in short transactions, yielding how many records each read and announced."""
    for source in feed.sources:
        yield from _baseline(source)


def _baseline(source: Source) -> Iterator[tuple[int, int]]:
    # Unlocked, a second baseline would repeat these, or a stale state would follow a newer event.
    records = source.model._base_manager.select_for_update(of=["self"], no_key=True).order_by("pk")
    if source.select_related:
        records = records.select_related(*source.select_related)
    ours = (source.feed.name, source.model._meta.label_lower)
    remaining = records
    while True:
        with transaction.atomic():
            if not (chunk := list(remaining[:CHUNK])):
                return
            unannounced = {source.record_id(record): record for record in chunk}
            # By record id alone, so that the planner has one index to choose from.
            events = Event.objects.filter(record_id__in=list(unannounced))
            for record_id, *owner in events.values_list("record_id", "feed", "record_type"):
                if tuple(owner) == ours:
                    unannounced.pop(record_id, None)
            changes = [(key, source.describe(r, "created")) for key, r in unannounced.items()]
            appended = log.append(source, changes)
        yield len(chunk), appended
        remaining = records.filter(pk__gt=chunk[-1].pk)
