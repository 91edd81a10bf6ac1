"""Gives a "created" event to each stored record that has none."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.db import transaction

from changes.feeds import Feed, Source
from changes.models import Event
from changes.tracking import appending
from changes.utils import sql
from changes.utils.among import among
from changes.utils.chunks import CHUNK


def baseline(feed: Feed) -> Iterator[tuple[int, int]]:
    """Work in short transactions, yielding how many records each read and announced."""
    sql.expect_bulk_work()
    for source in feed.sources:
        yield from _baseline(source)


def events_of(source: Source, record_ids: Iterable[str], *fields: str) -> list[tuple[Any, ...]]:
    """The record id and these fields of each event about these records."""
    # By record id alone, so that the planner has one index to choose from.
    events = Event.objects.filter(among("record_id", record_ids))
    rows = events.values_list("feed", "record_type", "record_id", *fields)
    return [row[2:] for row in rows if row[:2] == (source.feed.name, source.label)]


def _baseline(source: Source) -> Iterator[tuple[int, int]]:
    # Unlocked, a second baseline would repeat these, or a stale state would follow a newer event.
    records = source.records().select_for_update(of=["self"], no_key=True)
    remaining = records
    while True:
        with transaction.atomic():
            if not (chunk := list(remaining[:CHUNK])):
                return
            by_id = {source.record_id(record): record for record in chunk}
            announced = {event[0] for event in events_of(source, by_id)}
            changes = [
                (id, source.describe(r, "created"))
                for id, r in by_id.items()
                if id not in announced
            ]
            appended = appending.append(source, changes)
        yield len(chunk), appended
        remaining = records.filter(pk__gt=chunk[-1].pk)
