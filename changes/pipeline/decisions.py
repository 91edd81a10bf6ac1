"""Compares a described write with the record's latest description, and gives the events."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from changes.capture import keys
from changes.feeds import Change, Source
from changes.models import Audience
from changes.pipeline.answers import Described, NewEvent, NoTombstone, new_event, tombstone_event
from changes.pipeline.latest import Latest, NoDigest
from changes.pipeline.loaded_writes import (
    Changed,
    Deleted,
    LoadedWrite,
    Outcome,
    Unchanged,
)
from changes.utils.immutable import immutable
from changes.utils.json import to_json


class Undeletable(Exception):
    """Readers need a record's deletion, which the describe function did not give."""


@immutable
class Effect:
    """What one write does to its feed."""

    # Each with its change: "created", "updated" or "deleted".
    events: Sequence[tuple[NewEvent, str]]
    latest: Latest | None
    # Why these events are not all that readers need.
    error: Exception | None = None


def compare(write: LoadedWrite, last: Latest | None, outcome: Outcome, is_filling: bool) -> Effect:
    """`is_filling`: nobody has read the snapshot yet, so records may join it without an event."""
    source, at = write.source, write.write.time
    if isinstance(outcome, Changed):
        if outcome.described.error:
            raise outcome.described.error
        changed = _changed_in_snapshot if source.feed.snapshot else _changed
        return changed(source, outcome.before, outcome.described, at)
    if isinstance(outcome, Deleted):
        return Effect(_deletion(source, outcome.before, at), None)
    if isinstance(outcome, Unchanged):
        return _unchanged(source, last, outcome.described, at, is_filling)
    return Effect((), _unannounced(write) if outcome.is_creation else last)


def of_held(write: LoadedWrite, last: Latest | None) -> Effect:
    """The write waits. On a snapshot feed a later one may go first, and then be the creation."""
    return Effect((), last or (_unannounced(write) if write.source.feed.snapshot else None))


def of_overdue(write: LoadedWrite, last: Latest | None, at: datetime) -> Effect:
    """The write goes on waiting, and a snapshot's readers lose the record meanwhile."""
    events = _deletion(write.source, last, at) if last and last.payload else ()
    return Effect(events, _unannounced(write))


def of_dropped(write: LoadedWrite, last: Latest | None) -> Effect:
    """The write gives no event, so the record's state is no longer known."""
    known = last or Latest(write.row_id, "", "", NoTombstone.FAILED)
    unknown = Latest(known.record_id, known.scope_keys, NoDigest.FAILED, known.tombstone)
    return Effect((), None if write.is_deletion else unknown)


def _unannounced(write: LoadedWrite) -> Latest:
    return Latest(write.row_id, "", NoDigest.UNANNOUNCED, NoTombstone.NONE)


def following(last: Latest | None, new: Described) -> Latest | None:
    """The latest description after this write."""
    if new.change == "deleted":
        return None
    if new.event and new.event.audience != Audience.PRIVATE:
        return Latest(new.record_id, new.event.scope_keys, new.digest, new.tombstone)
    # Readers were not told. Scopes that still hold the old state may get only its deletion.
    held = last.scope_keys.split() if last and last.record_id == new.record_id else []
    if new.scope_keys is not None:
        held = [key for key in held if key in new.scope_keys]
    tombstone = last.tombstone if last and held else new.tombstone
    return Latest(new.record_id, " ".join(held), new.digest, tombstone)


def _changed(source: Source, last: Latest | None, new: Described, at: datetime) -> Effect:
    own = [(new.event, new.change)] if new.event else []
    try:
        return Effect([*_departures(source, last, new, at), *own], following(last, new))
    except Undeletable as error:
        return Effect(own, following(last, new), error)


def _changed_in_snapshot(
    source: Source, last: Latest | None, new: Described, at: datetime
) -> Effect:
    """The events that keep a reader's copy right, whatever the function left out."""
    if keys.is_too_long(new.row_id) and new.change != "deleted":
        raise ValueError(f"On a snapshot feed, a key has at most {keys.LONGEST_ROW_ID} bytes.")
    held = last if last and last.payload else None
    hidden = new.event and not new.event.is_shown
    events = [_marked(source, new.event, new.change)] if new.event and hidden else []
    shown = new.state if hidden or not new.event else new.event
    if new.state and held and (held.record_id, held.digest) == (new.record_id, new.digest):
        return Effect(events, held._replace(tombstone=new.tombstone))

    # Where test events are not served, a record that has become a test is gone.
    if held and not (shown and shown.audience in (held.audience, Audience.PUBLIC)):
        events += _deletion(source, held, at)
        last = held = None
    if shown and shown is not new.event:
        new = replace(new, event=shown, scope_keys=shown.scope_keys)
    events += _departures(source, last, new, at)
    latest = following(last, new)
    if not shown:
        return Effect(events, latest)
    if not latest:
        return Effect([*events, _marked(source, shown, "deleted")], None)
    change = "updated" if held and held.record_id == new.record_id else "created"
    event, _ = marked = _marked(source, shown, change)
    return Effect([*events, marked], _showing(latest, event, event.uid))


def _unchanged(
    source: Source, last: Latest | None, state: Described, at: datetime, is_filling: bool
) -> Effect:
    latest, event = last or following(None, state), state.event
    if last and event and event.scope_keys == last.scope_keys:
        latest = last._replace(tombstone=state.tombstone)
    if not (source.feed.snapshot and latest and not latest.payload and event and event.is_shown):
        return Effect((), latest)
    if is_filling:
        return Effect((), _showing(latest, _marked(source, event, "created")[0]))
    return _changed_in_snapshot(source, latest, state, at)


def _departures(
    source: Source, last: Latest | None, new: Described, at: datetime
) -> list[tuple[NewEvent, str]]:
    """The deletions for a key or scopes that the record has left, with nothing of its new state."""
    if not last:
        return []
    if last.record_id != new.record_id:
        return _deletion(source, last, at)
    if new.scope_keys is None or new.scope_keys == last.scope_keys:
        return []
    if not (left := set(last.scope_keys.split()).difference(new.scope_keys.split())):
        return []
    return [
        (event._replace(scope_keys=" ".join(sorted(left)), scoped_only=True), change)
        for event, change in _deletion(source, last, at)
    ]


def _deletion(source: Source, last: Latest, at: datetime) -> list[tuple[NewEvent, str]]:
    """For everyone who holds the record, from what they were last told."""
    if not last.can_be_deleted:
        raise Undeletable('The function raised when it was asked for "deleted".')
    event = tombstone_event(source, last.record_id, last.tombstone, at)
    # A copy must lose the record, whatever the function says.
    if last.payload and not (event and event.audience == last.audience):
        bare = Change(f"{source.label.partition('.')[2]}.deleted", audience=last.audience)
        event = new_event(source.feed, last.record_id, bare, at)
    if not event:
        return []
    scope_keys = sorted({*event.scope_keys.split(), *last.scope_keys.split()})
    return [_marked(source, event._replace(scope_keys=" ".join(scope_keys)), "deleted")]


def _marked(source: Source, event: NewEvent, change: str) -> tuple[NewEvent, str]:
    """On a snapshot feed, an event also names its record and its change."""
    if not source.feed.snapshot:
        return event, change
    record = {"type": source.name, "id": event.record_id}
    members = to_json({"record": record, "change": change}).decode()
    payload = members if event.payload == "{}" else f"{event.payload[:-1]},{members[1:]}"
    return event.with_payload(payload), change


def _showing(latest: Latest, event: NewEvent, event_uid: str = "") -> Latest:
    """The description with this event as the snapshot's. It gets its place when it is appended."""
    return Latest(
        record_id=latest.record_id,
        scope_keys=event.scope_keys,
        digest=latest.digest,
        tombstone=latest.tombstone,
        audience=event.audience,
        payload=event.payload,
        event_uid=event_uid,
    )
