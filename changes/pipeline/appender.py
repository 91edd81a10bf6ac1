"""Stores what a batch came to: events, latest descriptions, and requests for later batches."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import count

from django.conf import settings
from django.db import connection
from django.db.models import Min

from changes.capture import outbox
from changes.feeds import Feed
from changes.models import Description, Event, Rewrite, ScopeEntry
from changes.pipeline import latest
from changes.pipeline.answers import NewEvent
from changes.pipeline.batches import Result
from changes.pipeline.latest import Latest
from changes.utils.statements import Statements

COLUMNS = ("position", "tag", "feed", "record_type", *NewEvent._fields)
TIME = COLUMNS.index("occurred_at")


def append(
    feed: Feed, result: Result, slots: Sequence[tuple[int, int]], statements: Statements
) -> None:
    """`slots` has a position and a tag for each event."""
    rows, entries, positions = [], [], {}
    # The rows that one statement writes share their time.
    as_stored = cache(_for_sqlite) if connection.vendor == "sqlite" else None
    for (position, tag), (label, event) in zip(slots, result.events, strict=True):
        rows.append(row := [position, tag, feed.name, label, *event])
        if as_stored:
            row[TIME] = as_stored(event.occurred_at)
        for key in event.scope_keys.split():
            entries.append((key, position))
        positions[event.uid] = position
    statements.insert(Event._meta.db_table, COLUMNS, rows)
    statements.insert(ScopeEntry._meta.db_table, ("key", "position"), entries)

    early_places = _early_places(feed)
    for part in result.sources:
        placed = {row_id: _placed(it, positions, early_places) for row_id, it in part.new.items()}
        latest.save(part.source, part.old, placed, statements)
        outbox.request(part.source, part.requests)
        if part.needs_repair:
            Rewrite.note(part.source.label, feed.name)


def _placed(it: Latest | None, positions: Mapping[str, int], early: Iterator[int]) -> Latest | None:
    if not (it and it.payload and it.place is None):
        return it
    place = positions[it.event_uid] if it.event_uid else next(early)
    return it._replace(place=place, event_uid="")


def _early_places(feed: Feed) -> Iterator[int]:
    """For records that are older than the snapshot, and join it without an event."""
    lowest = Description.objects.filter(feed=feed.name, place__lt=0).aggregate(at=Min("place"))
    yield from count((lowest["at"] or 0) - 1, -1)


def _for_sqlite(time: str) -> str:
    """It keeps a time without its zone."""
    zone = connection.timezone if settings.USE_TZ else None
    return str(datetime.fromisoformat(time).astimezone(zone).replace(tzinfo=None))
