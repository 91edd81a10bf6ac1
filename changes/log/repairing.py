"""Finds the records that readers' copies would get wrong, and appends what mends them."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import orjson
from django.db import Error

from changes.capture import keys
from changes.capture.outbox import Operation, Request
from changes.feeds import Change, Source
from changes.log.baseline import ask, record_id
from changes.models import Description, Head
from changes.pipeline import describing, latest
from changes.pipeline.history import events_of
from changes.pipeline.latest import Latest
from changes.utils import sql
from changes.utils.chunks import CHUNK, Advance, in_chunks
from changes.utils.json import to_json

LAST_EVENT = ("uid", "occurred_at", "scope_keys", "payload")


class Fault(Enum):
    UNDESCRIBABLE = "cannot be described: {error}"
    UNANNOUNCED = "has no event. Run baseline {feed}."
    DIFFERENT = "differs from its latest event."
    UNLISTED = "is missing from the snapshot."
    GONE = "has events but is gone."
    # Readers cannot tell yet.
    OLD_DELETION = "would be deleted with an outdated event."


class Finding(NamedTuple):
    fault: Fault
    row_id: str
    record_id: str
    error: str = ""


def findings(source: Source, advance: Advance) -> Iterator[list[Finding]]:
    """For a chunk of records at a time."""
    has_all_events = not Head.objects.get(feed=source.feed.name).pruned
    for chunk in in_chunks(source.records()):
        yield _compare(source, chunk, has_all_events)
        advance(len(chunk))
    known = Description.objects.filter(feed=source.feed.name, source=source.name).order_by("row_id")
    remaining = known
    while ids := dict(remaining.values_list("row_id", "record_id")[:CHUNK]):
        there = keys.stored(source, ids)
        yield [Finding(Fault.GONE, *pair) for pair in ids.items() if pair[0] not in there]
        remaining = known.filter(row_id__gt=list(ids)[-1])


def repair(source: Source, advance: Advance = lambda count: None) -> None:
    sql.expect_bulk_work()
    for found in findings(source, advance):
        ask(source, [Request(_remedy(it.fault), it.row_id) for it in found])


def _remedy(fault: Fault) -> Operation:
    return Operation.BASELINE if fault is Fault.UNANNOUNCED else Operation.COMPARE


def _compare(source: Source, records: list[Any], has_all_events: bool) -> list[Finding]:
    ids = {keys.row_id_of(source.model, r): (record_id(source, r), r) for r in records}
    known = latest.load(source, ids)
    columns = ("position", *(LAST_EVENT if source.append_only else ()))
    events = events_of(source, [id for id, _ in ids.values()], *columns)
    last_events = {id: rest for id, _, *rest in sorted(events)}

    def fault_of(row_id: str, id: str, record: Any) -> Fault | None:
        state = source.describe(record, "created")
        if state and has_all_events and id not in last_events:
            return Fault.UNANNOUNCED
        if not source.append_only:
            return _against_description(source, record, state, id, known.get(row_id))
        if state and id in last_events and not _matches_event(source, state, *last_events[id]):
            return Fault.DIFFERENT
        return None

    found = []
    with describing.project_defaults():
        for row_id, (id, record) in ids.items():
            try:
                if fault := fault_of(row_id, id, record):
                    found.append(Finding(fault, row_id, id))
            except Error:
                raise
            except Exception as error:
                found.append(Finding(Fault.UNDESCRIBABLE, row_id, id, ascii(error)[:300]))
    return found


def _against_description(
    source: Source, record: Any, state: Change | None, id: str, last: Latest | None
) -> Fault | None:
    if last is None:
        return Fault.DIFFERENT if state else None
    if (last.record_id, last.digest) != (id, describing.digest(source.feed, state)):
        return Fault.DIFFERENT
    if source.feed.snapshot and state and state.audience in describing.SHOWN and not last.payload:
        return Fault.UNLISTED
    return Fault.OLD_DELETION if last.tombstone != describing.tombstone_of(source, record) else None


def _matches_event(source: Source, state: Change, *event: Any) -> bool:
    uid, at, scope_keys, payload = event
    expected = to_json(source.feed.view.payload(uid, state.occurred_at or at, state))
    same_scopes = scope_keys.split() == source.feed.scope_keys(state)
    return bool(same_scopes and orjson.loads(payload) == orjson.loads(expected))
