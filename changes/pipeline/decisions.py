"""The decide stage: a write's events, from its answers and the record's latest description.

`decide` is pure. It runs no query and no project's code, and changes none of its arguments.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

import orjson

from changes.capture import keys
from changes.capture.outbox import Operation
from changes.feeds import Change, Source
from changes.models import RecordState
from changes.pipeline.answers import Answers
from changes.pipeline.events import PRIVATE, PUBLIC, NewEvent, new_event
from changes.pipeline.latest import Latest
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.tombstones import FAILED_TOMBSTONE, NO_TOMBSTONE
from changes.utils.immutable import immutable

DESCRIBED = RecordState.DESCRIBED.value


class NoAnswer(Enum):
    """Why the function's answers for a write are not at hand."""

    # The latest description has all that is needed.
    NOT_NEEDED = auto()
    # Another write will say how the record stands.
    SUPERSEDED = auto()
    # The write waits for a retry.
    HELD = auto()
    # The function failed, and the write will not be retried.
    DROPPED = auto()


class Undeletable(Exception):
    """Readers need a record's deletion, which the describe function did not give."""


class Deletion(NamedTuple):
    """An event that is made from what readers were last told, and has nothing of the new state."""

    last: Latest
    # The keys of the scopes that the record has left. Empty if it is for all who hold the record.
    left: str = ""
    stays_in: str = ""

    def event(self, source: Source, at: datetime) -> NewEvent | None:
        last = self.last
        event = last.tombstone.event(source, last.record_id, at)
        # A copy must lose the record, whatever the function says.
        if last.is_in_snapshot and not (event and event.audience == last.audience):
            bare = Change(f"{source.label.partition('.')[2]}.deleted", audience=last.audience)
            event = new_event(source.feed, last.record_id, bare, at, "")
        if not event:
            return None
        every = " ".join(sorted({*event.scope_keys.split(), *last.scope_keys.split()}))
        event = event._replace(
            scope_keys=self.left or every, scoped_only=bool(self.left), stays_in=self.stays_in
        )
        return _marked(source, event, "deleted")


@immutable
class Decision:
    events: Sequence[NewEvent | Deletion]
    latest: Latest | None
    # Why these events are not all that readers need.
    error: Exception | None = None


def decide(
    write: LoadedWrite, last: Latest | None, given: Answers | NoAnswer, is_filling: bool
) -> Decision:
    """`is_filling`: nobody has read the snapshot yet, so records may join it without an event."""
    source = write.source
    match write.operation, given:
        case Operation.DELETE, _ if not (last or write.is_image):
            return Decision((), None)
        case _, Answers() if source.publication and _is_same(last, given):
            return _unchanged(write, last, given, is_filling)
        case _, Answers() if write.is_own or write.operation == Operation.DELETE:
            return _changed(write, last, given)
        case _, Answers(event=event) if last and last.is_forgotten:
            is_visible = event and event.audience != PRIVATE
            return _changed(write, last, given) if is_visible else Decision((), last)
        case Operation.FILL, Answers():
            return _unchanged(write, last, given, is_filling)
        case Operation.COMPARE, Answers() if _is_same(last, given):
            return _unchanged(write, last, given, is_filling)
        case _, Answers():
            return _changed(write, last, given)
        case Operation.DELETE, NoAnswer.NOT_NEEDED if last:
            error = _undeletable(write, last)
            return Decision([] if error else [Deletion(last)], None, error)
        case Operation.GIVE_UP, NoAnswer.NOT_NEEDED:
            events = [Deletion(last)] if last and last.is_in_snapshot else []
            return Decision(events, _unannounced(write))
        case Operation.INSERT, NoAnswer.SUPERSEDED if not last:
            return Decision((), _unannounced(write))
        case _, NoAnswer.HELD if source.feed.snapshot and not last:
            # A later write may go first, and is then the creation.
            return Decision((), _unannounced(write))
        case Operation.DELETE, NoAnswer.DROPPED:
            return Decision((), None)
        case _, NoAnswer.DROPPED:
            known = last or Latest(write.row_id, "", DESCRIBED, "", FAILED_TOMBSTONE)
            unknown = Latest(
                known.record_id, known.scope_keys, RecordState.FAILED, "", known.tombstone
            )
            return Decision((), unknown)
    return Decision((), last)


def following(last: Latest | None, new: Answers) -> Latest | None:
    """The latest description after a write with these answers."""
    if new.change == "deleted":
        return None
    state = DESCRIBED if new.digest else RecordState.FAILED
    if new.event and new.event.audience != PRIVATE:
        return Latest(new.record_id, new.event.scope_keys, state, new.digest, new.tombstone)
    # Readers were not told. Scopes that still hold the old state may get only its deletion.
    held = last.scope_keys.split() if last and last.record_id == new.record_id else []
    if new.scope_keys is not None:
        held = [key for key in held if key in new.scope_keys]
    tombstone = last.tombstone if last and held else new.tombstone
    return Latest(new.record_id, " ".join(held), state, new.digest, tombstone)


def _changed(write: LoadedWrite, last: Latest | None, new: Answers) -> Decision:
    if write.source.feed.snapshot:
        return _changed_in_snapshot(write, last, new)
    own = [_marked(write.source, new.event, new.change)] if new.event else []
    if last and (departure := _departure(last, new)):
        error = _undeletable(write, last)
        return Decision(own if error else [departure, *own], following(last, new), error)
    return Decision(own, following(last, new))


def _changed_in_snapshot(write: LoadedWrite, last: Latest | None, new: Answers) -> Decision:
    """The events that keep a reader's copy right, whatever the function left out."""
    source, events = write.source, list[NewEvent | Deletion]()
    if keys.is_too_long(write.row_id) and new.change != "deleted":
        raise ValueError(f"On a snapshot feed, a key has at most {keys.LONGEST_ROW_ID} bytes.")
    held, shown = last if last and last.audience else None, new.event
    if not (shown and shown.is_shown):
        events += [_marked(source, shown, new.change)] if shown else []
        shown = new.state
    if new.state and held and _is_same(held, new):
        return Decision(events, held._replace(tombstone=new.tombstone))

    # Where test events are not served, a record that has become a test is gone.
    if held and not (shown and shown.audience in (held.audience, PUBLIC)):
        events.append(Deletion(held))
        last = held = None
    if shown and shown is not new.event:
        new = replace(new, event=shown, scope_keys=shown.scope_keys)
    if last and (departure := _departure(last, new)):
        if error := _undeletable(write, last):
            raise error
        events.append(departure)
    if not shown:
        return Decision(events, following(last, new))
    if new.change == "deleted":
        return Decision([*events, _marked(source, shown, "deleted")], None)
    change = "updated" if held and held.record_id == new.record_id else "created"
    events.append(_marked(source, shown, change))
    return Decision(events, _showing(new, shown))


def _unchanged(
    write: LoadedWrite, last: Latest | None, state: Answers, is_filling: bool
) -> Decision:
    """Readers need no news of the record, unless the snapshot lacks it."""
    latest, event = last or following(None, state), state.event
    if last and event and event.scope_keys == last.scope_keys:
        latest = last._replace(tombstone=state.tombstone)
    is_wanted = write.source.feed.snapshot and event and event.is_shown
    if not (is_wanted and event and latest and not latest.is_in_snapshot):
        return Decision((), latest)
    if not is_filling:
        return _changed_in_snapshot(write, latest, state)
    return Decision((), _showing(state, event, _marked(write.source, event, "created").payload))


def _showing(new: Answers, event: NewEvent, copy: str = "") -> Latest:
    """The description of a record whose event in the snapshot is this one."""
    state, tombstone = DESCRIBED if new.digest else RecordState.FAILED, new.tombstone
    return Latest(
        new.record_id,
        event.scope_keys,
        state,
        new.digest,
        tombstone,
        None,
        event.audience,
        copy,
        event.uid,
    )


def _departure(last: Latest, new: Answers) -> Deletion | None:
    """For a key or scopes that the record has left."""
    if last.record_id != new.record_id:
        return Deletion(last)
    if new.scope_keys is None or new.scope_keys == last.scope_keys:
        return None
    before, after = set(last.scope_keys.split()), set(new.scope_keys.split())
    # A scope that the record enters has it only if its readers get the event.
    stays_in = after if new.event and new.event.is_shown else after & before
    left = before - after
    return Deletion(last, " ".join(sorted(left)), " ".join(sorted(stays_in))) if left else None


def _undeletable(write: LoadedWrite, last: Latest) -> Undeletable | None:
    # No copy has a record that the snapshot lacks, and without the old row no retry can do better.
    if last.can_be_deleted or (write.source.feed.snapshot and not write.is_image):
        return None
    return Undeletable('The function raised when it was asked for "deleted".')


def _is_same(last: Latest | None, new: Answers) -> bool:
    return bool(
        last and last.digest and (last.record_id, last.digest) == (new.record_id, new.digest)
    )


def _unannounced(write: LoadedWrite) -> Latest:
    return Latest(write.row_id, "", RecordState.UNANNOUNCED, "", NO_TOMBSTONE)


def _marked(source: Source, event: NewEvent, change: str) -> NewEvent:
    """An event that gives a record's state also names the record and its change."""
    if not source.gives_states:
        return event.with_payload(event.payload, change)
    id, start = orjson.dumps(event.record_id).decode(), event.payload[:-1]
    members = f'"record":{{"type":"{source.name}","id":{id}}},"change":"{change}"}}'
    return event.with_payload(f"{start},{members}" if start != "{" else start + members, change)
