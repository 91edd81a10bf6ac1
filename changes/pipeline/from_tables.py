"""Loads records as they are now stored, for writes whose images do not hold the whole record."""

import copy
from bisect import bisect
from collections.abc import Container, Mapping, Sequence
from functools import partial
from itertools import chain

import orjson
from django.db.models import Model

from changes.capture import keys, outbox
from changes.capture.keys import Key
from changes.capture.outbox import CHANGES, WRITES, Indexed, Operation, Write
from changes.capture.tables import Capture
from changes.feeds import Source
from changes.pipeline import affected_records, answers, stored
from changes.pipeline.affected_records import Touch
from changes.pipeline.history import announced
from changes.pipeline.loaded_writes import Loaded, LoadedWrite
from changes.utils.attempts import attempt


def load(
    own: Capture,
    writes: Sequence[Indexed],
    indexes: Mapping[int, int | None],
    earlier_rows: Container[str],
    imaged: Sequence[LoadedWrite],
    *,
    knows_all: bool,
    with_relations: bool,
) -> Loaded:
    """`indexes` has the batch's writes by outbox id, with None for those that have no usable image.

    `earlier_rows` has the records that the batch has described already. Its snapshot does not show
    their events. `imaged` has the writes of this part that were loaded from their images.
    """
    source, traced = own.source, affected_records.trace(own.source, writes)
    groups = _grouped(_not_covered(traced.touches, imaged), one_write_each=own.is_whole)
    wanted = {first.row_id: first.key for first, *_ in groups if first.key}
    records = stored.read(source, list(wanted.values())) if wanted else {}
    # After the records, so that this covers every write that they show.
    pending = _pending(own, wanted)
    previous = [_previous(records.get(it[0].row_id), it) for it in groups]
    if with_relations:
        stored.fetch_relations(source, previous)
        stored.prefetch(source, records.values())
    asked = {it.row_id for it in chain(*groups) if it.operation == Operation.BASELINE}
    sound = {id: it for id, it in records.items() if id in asked and isinstance(it, Model)}
    record_ids = stored.record_ids(source, sound)
    with_events = announced(source, record_ids.values())
    last_groups = {touches[0].row_id: touches for touches in groups}

    def is_early(at: Touch, is_only_asked: bool) -> bool:
        """Whether the stored record shows a write that must get its own event first."""
        others = [
            index
            for id, is_held in pending.get(at.row_id, {}).items()
            # An earlier write that stays held gives way to this one, or makes it wait.
            if id in indexes or not (is_held and id < at.write.id)
            if (index := indexes.get(id, at.index)) is not None
        ]
        # A baseline waits for earlier writes too, since one of them may announce the record.
        if is_only_asked and at.row_id in record_ids:
            return bool(others) or at.row_id in earlier_rows
        return any(index >= at.index for index in others)

    def loaded(touches: Sequence[Touch], before: Model | None, shown: Write | None) -> LoadedWrite:
        # Writes with images of their own may lie between these, and must come first.
        is_related = all(touch.is_related for touch in touches)
        at = touches[-1] if own.is_whole and not is_related else touches[0]
        record, operations = records.get(at.row_id), _operations(source, touches)
        operation = _strongest(operations, record_ids.get(at.row_id) in with_events)
        is_superseded = is_early(at, all(it.operation not in CHANGES for it in touches))
        # The later write is described with the related rows as they are by then.
        is_put_off = is_superseded and not is_related
        follow_ups, given = sorted(operations - CHANGES.keys()) if is_put_off else [], None
        if record is None and not is_superseded:
            operation, is_superseded = Operation.DELETE, touches is not last_groups[at.row_id]
            texts = [touch.write.described for touch in touches if touch.write.described]
            given = answers.loads(texts[-1])[1] if texts else None
        return LoadedWrite(
            *(source, at.row_id, at.index, at.write, operation),
            *(record, before, given, knows_all, follow_ups),
            is_own=any(touch.request in CHANGES for touch in touches),
            is_image=False,
            is_superseded=is_superseded,
            touches=touches,
            shown=shown if source.publication or (is_related and source.gives_states) else None,
        )

    own_writes = [None] * len(groups) if own.is_whole else _own_writes_from(groups)
    found = list(map(loaded, groups, previous, own_writes))
    return Loaded(found, traced.overflow, traced.is_traced)


def _own_writes_from(groups: Sequence[Sequence[Touch]]) -> list[Write | None]:
    """For each group, the writes to its record's own rows from there on, merged into the last."""
    merged, found = dict[str, Write](), list[Write | None]()
    for touches in reversed(groups):
        row_id = touches[0].row_id
        for touch in reversed(touches):
            if touch.write.operation in WRITES and not touch.is_related:
                last = merged.get(row_id, touch.write)
                merged[row_id] = last._replace(context=_shared(last.context, touch.write.context))
        found.append(merged.get(row_id))
    return found[::-1]


def _shared(context: str, other: str) -> str:
    """The keys on which two contexts agree. One that was set in SQL may be any text."""
    if context == other:
        return context
    match [attempt(partial(orjson.loads, it), None) for it in (context, other)]:
        case [dict(values), dict(others)]:
            same = {name: it for name, it in values.items() if (name, it) in others.items()}
            return orjson.dumps(same).decode()
    return ""


def _not_covered(touches: Sequence[Touch], imaged: Sequence[LoadedWrite]) -> Sequence[Touch]:
    """Without the related rows' writes that an earlier write's event will already show."""
    if not (touches and imaged):
        return touches
    last, indexes = {it.row_id: it for it in imaged}, [it.index for it in imaged]

    def is_covered(touch: Touch) -> bool:
        if not (touch.is_related and (own := last.get(touch.row_id))) or own.answers:
            return False
        if own.index > touch.index or own.source.gives_states:
            return own.index < touch.index
        # On other feeds, each transaction gives an event. With no ticket to tell them apart, one
        # ends where another record is written.
        is_next = indexes[bisect(indexes, touch.index) - 1] == own.index
        return own.write.ticket == touch.write.ticket and bool(own.write.ticket or is_next)

    return [it for it in touches if not is_covered(it)]


def _operations(source: Source, touches: Sequence[Touch]) -> set[str]:
    # Readers of states need no event for a related row unless the record then differs.
    related = Operation.COMPARE if source.gives_states else Operation.UPDATE
    return {related if touch.is_related else touch.operation for touch in touches}


def _strongest(operations: set[str], has_event: bool) -> str:
    """The one that does the work of them all, for a record that is stored."""
    if operations & CHANGES.keys():
        return Operation.INSERT if Operation.INSERT in operations else Operation.UPDATE
    if Operation.BASELINE in operations and not has_event:
        return Operation.BASELINE
    return Operation.COMPARE if Operation.COMPARE in operations else Operation.FILL


def _grouped(touches: Sequence[Touch], *, one_write_each: bool) -> list[list[Touch]]:
    """The touches that are described together: each write's, or each transaction's to a record."""
    groups: list[list[Touch]] = []
    last_group: dict[str, list[Touch]] = {}

    def belongs(touch: Touch, group: list[Touch]) -> bool:
        if not (touch.operation in CHANGES and any(it.operation in CHANGES for it in group)):
            return True
        before = group[-1].write
        is_own = not (touch.is_related and group[-1].is_related)
        if (one_write_each and is_own) or touch.write.ticket != before.ticket:
            return False
        # With no ticket to tell transactions apart, a group ends where a later one has begun.
        return bool(before.ticket or before.held_by) or group[0].index == groups[-1][0].index

    for touch in sorted(touches, key=lambda touch: touch.index):
        if not ((group := last_group.get(touch.row_id)) and belongs(touch, group)):
            groups.append(group := [])
        group.append(touch)
        last_group[touch.row_id] = group
    return groups


def _previous(record: object, touches: Sequence[Touch]) -> Model | None:
    """The record with the earliest old value of each field that was written, if any was copied."""
    old = {name: value for touch in reversed(touches) for name, value in touch.old.items()}
    if not (old and isinstance(record, Model)):
        return None
    previous = copy.copy(record)
    previous._state.fields_cache = {}
    vars(previous).update(old)
    return previous


def _pending(own: Capture, records: Mapping[str, Key]) -> dict[str, dict[int, bool]]:
    """By row id, the `outbox.pending_states`: writes that will be described from their images."""
    if not (own.is_whole and records):
        return {}
    row_ids = dict(zip(keys.row_keys(own.model, records.values()), records, strict=True))
    pending = outbox.pending_states(own.source, row_ids, own.schema_hash)
    return {row_ids[row_key]: ids for row_key, ids in pending.items()}
