"""Finds the records that readers' copies have wrong, and appends events that correct them."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from enum import Enum
from typing import Any, NamedTuple

from django.db.models import QuerySet

from changes.backends import backend
from changes.capture import images, keys, noticed, obstacles
from changes.capture.keys import Key
from changes.capture.outbox import Operation, Request
from changes.capture.tables import captures, unwatched_fields
from changes.client import exact_json
from changes.errors import Refusal
from changes.feeds import Change, Source
from changes.log import noticing, numbering
from changes.models import Audience, Description, Head, RecordState
from changes.pipeline import answers, history, latest, observation, stored, timeouts
from changes.pipeline.environment import describing
from changes.pipeline.events import SHOWN
from changes.pipeline.latest import Latest
from changes.utils import chunks
from changes.utils.chunks import Advance
from changes.utils.json import to_exact_json
from changes.utils.text import printable

LAST_EVENT = ("uid", "occurred_at", "scope_keys", "payload")


class Fault(Enum):
    UNDESCRIBABLE = "cannot be described: {error}"
    UNANNOUNCED = "has no event. Run baseline {feed}."
    DIFFERENT = "differs from its latest event."
    UNLISTED = "is missing from the snapshot."
    LISTED = "is in the snapshot, though its function now hides it."
    RESTORED = (
        "was forgotten, and a restore has brought it back. Readers do not get it until it is saved."
        " Delete it again."
    )
    GONE = "has events but is gone."
    # Readers are not affected until the record is deleted.
    OLD_DELETION = "would be deleted with an outdated event."


class Finding(NamedTuple):
    fault: Fault
    row_id: str
    record_id: str
    error: str = ""
    # What the function now gives for "created".
    state: Change | None = None


class Place(NamedTuple):
    """How far a comparison has come. It goes through the records, and then their descriptions."""

    is_past_records: bool = False
    # A row id.
    after: str | None = None


def repair(source: Source, advance: Advance = lambda count: None) -> None:
    backend.transactions.expect_bulk_work()
    for found in findings(source, advance):
        correct(source, found)
        noticing.save_and_follow(source.feed)


def findings(source: Source, advance: Advance) -> Iterator[list[Finding]]:
    """Yield the faults of a source's records, a chunk at a time."""
    noticed.load()
    check_access(source)
    place: Place | None = Place()
    while place:
        found, count, place = look_at(source, place, chunks.CHUNK)
        yield found
        advance(count)


def check_access(source: Source) -> None:
    for obstacle in obstacles.in_database(captures(source).values()):
        raise Refusal(obstacle)


def look_at(source: Source, place: Place, most: int) -> tuple[list[Finding], int, Place | None]:
    """The faults of the next records, how many it has read, and the next place if there is one."""
    if not place.is_past_records:
        after = None if place.after is None else keys.parse(source.model, place.after)
        if not (wanted := stored.keys_after(source, after, most)):
            return [], 0, Place(is_past_records=True)
        last = keys.row_id(source.model, wanted[-1])
        _note_unseen_reads(source, wanted[0])
        return _compare(source, stored.read(source, wanted)), len(wanted), Place(False, last)
    known = _descriptions(source)
    known = known if place.after is None else known.filter(row_id__gt=place.after)
    # These cost far less than records do.
    ids = dict(known.values_list("row_id", "record_id")[: max(most, chunks.CHUNK)])
    return _gone(source, ids), 0, Place(True, list(ids)[-1]) if ids else None


def look_again(source: Source, row_ids: Sequence[str]) -> list[Finding]:
    wanted = keys.parse_all(source.model, row_ids)
    known = _descriptions(source).filter(row_id__in=row_ids).values_list("row_id", "record_id")
    return _compare(source, stored.read(source, wanted) if wanted else {}) + _gone(
        source, dict(known)
    )


def correct(source: Source, found: Sequence[Finding]) -> None:
    numbering.number_requests(source, [Request(_remedy(it.fault), it.row_id) for it in found])


def _note_unseen_reads(source: Source, key: Key) -> None:
    """Follow every column if deferring them changes an answer, as where it has `vars(record)`."""
    unread = [it for it in unwatched_fields(source).values() if not noticed.is_known(source, it)]

    def answer(is_deferring: bool) -> object:
        with nullcontext() if is_deferring else observation.deferring_nothing():
            [record] = stored.read(source, [key]).values()
            with observation.Call(source, record):
                return observation.describe(source, record, "created")

    if unread and source.feed.snapshot and source.needs_instances:
        found, is_late = list[object](), timeouts.after(timeouts.SECONDS)
        tries = iter([True, False, True])
        timeouts.call_each(source.feed, tries, answer, lambda _, it: found.append(it), is_late)
        # The third shows whether the answer changes by itself.
        if found[0] == found[2] != found[1] and isinstance(found[1], Change):
            for read in unread:
                noticed.note(source, read)


def _remedy(fault: Fault) -> Operation:
    return Operation.BASELINE if fault is Fault.UNANNOUNCED else Operation.COMPARE


def _descriptions(source: Source) -> QuerySet[Description]:
    return Description.objects.filter(feed=source.feed.name, source=source.name).order_by("row_id")


def _gone(source: Source, record_ids: dict[str, str]) -> list[Finding]:
    with describing(source.feed):
        there = keys.stored(source, record_ids)
    return [Finding(Fault.GONE, *pair) for pair in record_ids.items() if pair[0] not in there]


def _compare(source: Source, records: stored.Records) -> list[Finding]:
    has_all_events = not Head.objects.values_list("pruned", flat=True).get(feed=source.feed.name)
    ids = stored.record_ids(source, records)
    known = latest.load(source, ids)
    stored.prefetch(source, records.values())
    columns = LAST_EVENT if source.append_only else ()
    last_events = history.last_events(source, ids.values(), *columns)

    def finding_of(row_id: str) -> Finding | None:
        if isinstance(record := records[row_id], images.Unreadable):
            raise record
        with observation.Call(source, record):
            state = observation.describe(source, record, "created")
            fault = fault_of(ids[row_id], record, state, known.get(row_id))
        return Finding(fault, row_id, ids[row_id], state=state) if fault else None

    def fault_of(id: str, record: Any, state: Change | None, last: Latest | None) -> Fault | None:
        if last and last.state == RecordState.RESTORED:
            return Fault.RESTORED
        if last and last.is_forgotten:
            return Fault.DIFFERENT if state and state.audience != Audience.PRIVATE else None
        if state and has_all_events and id not in last_events:
            return Fault.UNANNOUNCED
        if not source.append_only:
            return _against_description(source, record, state, id, last)
        if state and id in last_events and not _matches_event(source, state, *last_events[id]):
            return Fault.DIFFERENT
        return None

    found = []

    def collect(row_id: str, result: Finding | BaseException | None) -> None:
        if isinstance(result, BaseException):
            found.append(
                Finding(Fault.UNDESCRIBABLE, row_id, ids[row_id], printable(repr(result))[:300])
            )
        elif result:
            found.append(result)

    is_late = timeouts.after(timeouts.LONG_SECONDS)
    timeouts.call_each(source.feed, iter(ids), finding_of, collect, is_late)
    return found


def _against_description(
    source: Source, record: Any, state: Change | None, id: str, last: Latest | None
) -> Fault | None:
    is_shown = bool(state and state.audience in SHOWN)
    if source.feed.snapshot and is_shown != bool(last and last.is_in_snapshot):
        return Fault.UNLISTED if is_shown else Fault.LISTED
    if last is None:
        return Fault.DIFFERENT if state else None
    digest = answers.digest(source.feed, state, source.feed.scope_keys(state) if state else "")
    if (last.record_id, last.digest) != (id, digest):
        return Fault.DIFFERENT
    return Fault.OLD_DELETION if last.tombstone != answers.tombstone_of(source, record) else None


def _matches_event(source: Source, state: Change, *event: Any) -> bool:
    uid, at, scope_keys, payload = event
    expected = to_exact_json(source.feed.view.payload(uid, state.occurred_at or at, state))
    same_scopes = scope_keys == source.feed.scope_keys(state)
    return bool(same_scopes and exact_json.loads(payload) == exact_json.loads(expected.decode()))
