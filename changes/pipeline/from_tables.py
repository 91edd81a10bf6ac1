"""Loads records as they are now stored, for writes whose images do not hold the whole record."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from django.db import Error
from django.db.models import Model

from changes.capture import images, keys, outbox
from changes.capture.keys import Key
from changes.capture.outbox import CHANGES, Operation, Write
from changes.capture.tables import Capture, captures
from changes.feeds import Source
from changes.models import Audience
from changes.pipeline import affected_records, answers, stored
from changes.pipeline.affected_records import Touch
from changes.pipeline.answers import Described
from changes.pipeline.history import announced
from changes.pipeline.latest import Latest, NoDigest
from changes.pipeline.loaded_writes import (
    Changed,
    Deleted,
    Indexed,
    Loaded,
    Outcome,
    Skipped,
    Unchanged,
)
from changes.utils.immutable import immutable


@immutable
class StoredWrite:
    """Writes to one record that are described together, from the record as it is stored."""

    source: Source
    row_id: str
    index: int
    write: Write
    touches: Sequence[Touch]
    record: Model | images.Unreadable | None
    # The record with the earliest old value of each field that was written, if any was copied.
    previous: Model | None
    # The stored record shows a write that comes later, and must not overtake it.
    is_early: bool
    # No later write in the batch touches the record.
    is_last: bool
    # Looked up only for a baseline.
    has_event: bool
    # Whether every record that readers hold has a latest description.
    knows_all: bool
    # By outbox id, the index of each of the source's writes in the batch.
    indexes: Mapping[int, int]

    @property
    def is_deletion(self) -> bool:
        return self.record is None

    @property
    def writes(self) -> Sequence[Indexed]:
        return [(touch.index, touch.write) for touch in self.touches]

    def is_described(self, last: Latest | None) -> bool:
        return False

    def is_dispensable(self, last: Latest | None) -> bool:
        """A fill gives no event. Nor need a repair, once an epoch has been started for it."""
        if last and last.digest == NoDigest.FAILED and not self.source.feed.snapshot:
            return self.operations <= {Operation.FILL, Operation.COMPARE}
        return self.operations == {Operation.FILL}

    @property
    def operations(self) -> set[str]:
        # A snapshot's readers need no event for a related row unless the record then differs.
        related = Operation.COMPARE if self.source.feed.snapshot else Operation.UPDATE
        return {related if touch.is_related else touch.operation for touch in self.touches}

    def follow_ups(self, *, was_described: bool, done: int) -> Sequence[str]:
        left = () if was_described else self.touches
        return sorted({touch.request for touch in left if touch.index < done})

    def describe(self, last: Latest | None) -> Outcome:
        try:
            return self._describe(last)
        except Error:
            raise
        except Exception:
            # Nothing is locked, so the record may have changed between two queries.
            [again] = _load(self.source, [self.touches], self.indexes, self.knows_all)
            return replace(again, is_last=self.is_last)._describe(last)

    def _describe(self, last: Latest | None) -> Outcome:
        record, operations = self.record, self.operations
        if self.is_early:
            is_creation = Operation.INSERT in operations and not last
            return Skipped(sorted(operations - CHANGES.keys()), is_creation)
        if record is None:
            return self._describe_deletion(last) if last and self.is_last else Skipped()
        if isinstance(record, images.Unreadable):
            raise record
        if last and last.is_forgotten and not any(it.request in CHANGES for it in self.touches):
            return self._describe_forgotten(record, last)

        record_id = answers.record_id_of(self.source, record)
        is_new = not last or last.record_id != record_id or last.digest == NoDigest.UNANNOUNCED
        if operations & CHANGES.keys():
            is_new &= self.knows_all or bool(last) or Operation.INSERT in operations
            return Changed(self._ask(record, None if is_new else self.previous or record), last)
        if Operation.BASELINE in operations and not self.has_event:
            return Changed(self._ask(record), last)
        if self.source.append_only:
            return Skipped()
        if Operation.COMPARE in operations:
            return Changed(self._ask(record), last) if is_new else self._compare(record, last)
        return Skipped() if last else Unchanged(self._ask(record))

    def _describe_deletion(self, last: Latest) -> Outcome:
        texts = [touch.write.described for touch in self.touches if touch.write.described]
        by_signal = Described.loads(texts[-1]) if texts else None
        return Changed(by_signal, last) if by_signal else Deleted(last)

    def _describe_forgotten(self, record: Model, last: Latest) -> Outcome:
        state = None if last.digest == NoDigest.RESTORED else self._ask(record)
        is_visible = state and state.event and state.event.audience != Audience.PRIVATE
        return Changed(state, last) if state and is_visible else Skipped()

    def _compare(self, record: Model, last: Latest | None) -> Outcome:
        assert last, "A record with no description is new."
        if (state := self._ask(record)).digest == last.digest:
            return Unchanged(state)
        return Changed(answers.as_update(self.source, record, state, self.write.time), last)

    def _ask(self, record: Model, previous: Model | None = None) -> Described:
        change = "created" if previous is None else "updated"
        return answers.describe(self.source, record, change, previous, self.write.time)


def load(
    source: Source, writes: Sequence[Indexed], indexes: Mapping[int, int], knows_all: bool
) -> Loaded:
    """`indexes` has the index of each of the source's writes in the batch, by outbox id."""
    traced = affected_records.trace(source, writes)
    groups = _grouped(traced.touches, one_write_each=captures(source)[""].is_whole)
    return Loaded(_load(source, groups, indexes, knows_all), traced.overflow, traced.is_traced)


def _grouped(touches: Sequence[Touch], *, one_write_each: bool) -> list[list[Touch]]:
    """The touches that are described together: each write's, or each transaction's to a record."""
    groups: list[list[Touch]] = []
    last_group: dict[str, list[Touch]] = {}

    def belongs(touch: Touch, group: list[Touch]) -> bool:
        if not (touch.operation in CHANGES and any(it.operation in CHANGES for it in group)):
            return True
        if one_write_each or touch.write.ticket != group[-1].write.ticket:
            return False
        # With no ticket to tell transactions apart, a group ends where a later one has begun.
        return bool(touch.write.ticket) or group[0].index == groups[-1][0].index

    for touch in sorted(touches, key=lambda touch: touch.index):
        if not ((group := last_group.get(touch.row_id)) and belongs(touch, group)):
            groups.append(group := [])
        group.append(touch)
        last_group[touch.row_id] = group
    return groups


def _load(
    source: Source, groups: Sequence[Sequence[Touch]], indexes: Mapping[int, int], knows_all: bool
) -> list[StoredWrite]:
    own = captures(source)[""]
    wanted = {first.row_id: first.key for first, *_ in groups if first.key}
    records = stored.read(source, list(wanted.values())) if wanted else {}
    # After the records, so that this covers every write that they show.
    pending = _pending(own, wanted)
    earlier = {id(it): _previous(records.get(it[0].row_id), it) for it in groups}
    stored.fetch_relations(source, list(filter(None, earlier.values())))
    stored.prefetch(source, records.values())
    asked = {it.row_id for it in chain(*groups) if it.operation == Operation.BASELINE}
    sound = {id: it for id, it in records.items() if id in asked and isinstance(it, Model)}
    baselined = stored.record_ids(source, sound)
    with_events = announced(source, baselined.values())
    last_groups = {touches[0].row_id: touches for touches in groups}

    def loaded(touches: Sequence[Touch]) -> StoredWrite:
        # Writes with images of their own may lie between these, and must come first.
        at = touches[-1] if own.is_whole else touches[0]
        # An earlier write that stays held gives way to this one, or makes it wait.
        others = [
            other
            for other, is_held in pending.get(at.row_id, {}).items()
            if other in indexes or not (is_held and other < at.write.id)
        ]
        is_early = any(indexes.get(other, at.index) >= at.index for other in others)
        only_asked = all(touch.operation not in CHANGES for touch in touches)
        return StoredWrite(
            *(source, at.row_id, at.index, at.write, touches, records.get(at.row_id)),
            previous=earlier[id(touches)],
            # A baseline waits for earlier writes too, since one of them may announce the record.
            is_early=is_early or bool(others and only_asked and at.row_id in baselined),
            is_last=touches is last_groups[at.row_id],
            has_event=baselined.get(at.row_id) in with_events,
            knows_all=knows_all,
            indexes=indexes,
        )

    return list(map(loaded, groups))


def _previous(record: object, touches: Sequence[Touch]) -> Model | None:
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
