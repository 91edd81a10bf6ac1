"""Finds where records, events, scopes and heads disagree."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from datetime import datetime
from uuid import UUID

import orjson
from django.db.models import Max

from changes.feeds import Change, Feed, Source, registry
from changes.models import Event, Head, ScopeEntry
from changes.tracking.baseline import events_of
from changes.utils import sql
from changes.utils.chunks import CHUNK, chunks
from changes.utils.json import to_json

Advance = Callable[[int], None]
LATEST = ("id", "uid", "type", "occurred_at", "scope_keys", "payload")


def problems(advance: Advance) -> Iterator[str]:
    with sql.snapshot():
        heads = Head.objects.in_bulk()
        entries = 0
        for head in heads.values():
            yield from _check_head(head)
            entries += yield from _check_scopes(head.feed, advance)
        if (stray := ScopeEntry.objects.count() - entries) > 0:
            yield f"{stray} scope entries belong to no event."
        for feed in registry.values():
            if feed.name not in heads:
                yield f"{feed.name}: the feed has no head. Run migrate."
                continue
            for source in feed.sources:
                yield from _check_records(source, heads[feed.name], advance)


def _check_head(head: Head) -> Iterator[str]:
    events = Event.objects.filter(feed=head.feed, position__isnull=False)
    last = events.aggregate(last=Max("position"))["last"] or head.pruned
    if last != head.position:
        yield f"{head.feed}: the head is at {head.position}, but the last event is at {last}."
    if events.filter(position__lte=head.pruned).exists():
        yield f"{head.feed}: there are events at or below the pruned position {head.pruned}."


def _check_scopes(feed: str, advance: Advance) -> Generator[str, None, int]:
    """Returns how many entries the feed's events account for."""
    events = Event.objects.filter(feed=feed, position__isnull=False).order_by("position")
    total = 0
    for chunk in chunks(events.values_list("position", "uid", "scope_keys").iterator(CHUNK)):
        wanted = {(UUID(key), at): uid for at, uid, keys in chunk for key in keys.split()}
        entries = ScopeEntry.objects.filter(
            key__in={key for key, _ in wanted}, position__range=(chunk[0][0], chunk[-1][0])
        )
        missing = wanted.keys() - set(entries.values_list("key", "position"))
        for uid in sorted({wanted[entry] for entry in missing}):
            yield f"{feed}: {uid} is missing from a scope's index."
        total += len(wanted) - len(missing)
        advance(len(chunk))
    return total


def _check_records(source: Source, head: Head, advance: Advance) -> Iterator[str]:
    feed, announced = source.feed, 0
    for chunk in chunks(source.records().iterator(CHUNK)):
        by_id = {source.record_id(record): record for record in chunk}
        latest = {id: rest for id, _, *rest in sorted(events_of(source, by_id, *LATEST))}
        announced += len(latest)
        for id, record in by_id.items():
            if (change := source.describe(record, "created")) is None:
                continue
            if id not in latest and not head.pruned:
                yield f"{feed.name}: {source.label} {id} has no event. Run baseline {feed.name}."
            elif id in latest and source.exact and not _matches(feed, change, *latest[id]):
                yield f"{feed.name}: {source.label} {id} differs from its latest event."
        advance(len(chunk))
    if source.exact:
        events = Event.objects.filter(feed=feed.name, record_type=source.label)
        if lost := events.values("record_id").distinct().count() - announced:
            yield f"{feed.name}: {lost} {source.label} records have events but are gone."


def _matches(
    feed: Feed, change: Change, uid: str, type: str, at: datetime, keys: str, payload: str
) -> bool:
    expected = to_json(feed.view.payload(uid, change.occurred_at or at, replace(change, type=type)))
    return keys.split() == feed.scope_keys(change) and orjson.loads(payload) == orjson.loads(
        expected
    )
