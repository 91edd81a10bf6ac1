"""Finds the records that readers' copies have wrong, and appends events that correct them."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from changes.backends import backend
from changes.capture import images, keys
from changes.capture.outbox import Operation, Request
from changes.client import exact_json
from changes.feeds import Change, Source
from changes.log import numbering
from changes.models import Audience, Description, Head, RecordState
from changes.pipeline import answers, history, latest, stored, timeouts
from changes.pipeline.events import SHOWN
from changes.pipeline.latest import Latest
from changes.utils.chunks import CHUNK, Advance
from changes.utils.json import to_exact_json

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


def findings(source: Source, advance: Advance) -> Iterator[list[Finding]]:
    """Yield the faults of a source's records, a chunk at a time."""
    has_all_events = not Head.objects.get(feed=source.feed.name).pruned
    for chunk in stored.in_chunks(source):
        yield _compare(source, chunk, has_all_events)
        advance(len(chunk))
    known = Description.objects.filter(feed=source.feed.name, source=source.name).order_by("row_id")
    remaining = known
    while ids := dict(remaining.values_list("row_id", "record_id")[:CHUNK]):
        there = keys.stored(source, ids)
        yield [Finding(Fault.GONE, *pair) for pair in ids.items() if pair[0] not in there]
        remaining = known.filter(row_id__gt=list(ids)[-1])


def repair(source: Source, advance: Advance = lambda count: None) -> None:
    backend.transactions.expect_bulk_work()
    for found in findings(source, advance):
        numbering.number_requests(source, [Request(_remedy(it.fault), it.row_id) for it in found])


def _remedy(fault: Fault) -> Operation:
    return Operation.BASELINE if fault is Fault.UNANNOUNCED else Operation.COMPARE


def _compare(source: Source, records: stored.Records, has_all_events: bool) -> list[Finding]:
    ids = stored.record_ids(source, records)
    known = latest.load(source, ids)
    stored.prefetch(source, records.values())
    columns = LAST_EVENT if source.append_only else ()
    last_events = history.last_events(source, ids.values(), *columns)

    def fault_of(row_id: str) -> Fault | None:
        id, record = ids[row_id], records[row_id]
        if isinstance(record, images.Unreadable):
            raise record
        state = source.describe(record, "created")
        last = known.get(row_id)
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

    def collect(row_id: str, result: Fault | BaseException | None) -> None:
        if isinstance(result, BaseException):
            found.append(Finding(Fault.UNDESCRIBABLE, row_id, ids[row_id], ascii(result)[:300]))
        elif result:
            found.append(Finding(result, row_id, ids[row_id]))

    timeouts.call_each(iter(ids), fault_of, collect, timeouts.after(timeouts.LONG_SECONDS))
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
