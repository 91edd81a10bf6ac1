"""What a snapshot feed adds: events that name their record, and the last one kept for each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import count

from django.db.models import Min

from changes.feeds import Feed, Source
from changes.models import Audience, Description, SnapshotEntry
from changes.tracking import latest
from changes.tracking.describing import Described, Draft
from changes.tracking.latest import Latest
from changes.utils.json import to_json
from changes.utils.statements import Statements


def marked(source: Source, event: Draft, change: str) -> Draft:
    record = {"type": source.name, "id": event.record_id}
    members = to_json({"record": record, "change": change}).decode()
    payload = members if event.payload == "{}" else f"{event.payload[:-1]},{members[1:]}"
    return event._replace(payload=payload)


def tell(
    source: Source, last: Latest | None, new: Described, at: datetime
) -> tuple[list[tuple[Draft, str]], Latest | None]:
    """The events that keep a reader's copy right, each with its change, and the new description."""
    if len(new.row_id.encode()) > latest.LONGEST_KEY:
        raise ValueError(f"On a snapshot feed, a key has at most {latest.LONGEST_KEY} bytes.")
    held = last if last and last.payload else None
    events = [(new.event, new.change)] if new.event and not new.event.is_shown else []
    shown = new.state if events or not new.event else new.event
    if new.state and held and (held.record_id, held.digest) == (new.record_id, new.digest):
        return events, held._replace(deletion=new.deletion)

    # Where test events are not served, a record that has become a test is gone.
    if held and not (shown and shown.audience in (held.audience, Audience.PUBLIC)):
        events += [(event, "deleted") for event in latest.deletion(source, held, at)]
        last = held = None
    if shown:
        new = replace(new, event=shown, scope_keys=shown.scope_keys)
    if last:
        events += [(event, "deleted") for event in latest.farewells(source, last, new, at)]
    following = latest.next_description(last, new)
    if shown and following:
        change = "updated" if held and held.record_id == new.record_id else "created"
        return [*events, (shown, change)], showing(source, following, shown, change)
    return [*events, (shown, "deleted")] if shown else events, following


def showing(source: Source, description: Latest, event: Draft, change: str = "created") -> Latest:
    """Its place is given when the batch is stored."""
    payload = marked(source, event, change).payload
    return description._replace(
        scope_keys=event.scope_keys, place=None, audience=event.audience, payload=payload
    )


def early_places(feed: Feed) -> Iterator[int]:
    """For records that are older than the snapshot, and join it without an event."""
    lowest = Description.objects.filter(feed=feed.name, place__lt=0).aggregate(at=Min("place"))
    yield from count((lowest["at"] or 0) - 1, -1)


def index(
    feed: Feed,
    old: Mapping[str, Latest],
    new: Mapping[str, Latest | None],
    statements: Statements,
) -> None:
    def entries(description: Latest | None) -> set[tuple[str, int]]:
        if not description or description.place is None:
            return set()
        return {(key, description.place) for key in description.scope_keys.split()}

    before = {entry for row_id in new for entry in entries(old.get(row_id))}
    after = {entry for description in new.values() for entry in entries(description)}
    table = SnapshotEntry._meta.db_table
    statements.delete(table, ("key", "place"), list(before - after))
    statements.insert(table, ("key", "place", "feed"), [(*e, feed.name) for e in after - before])
