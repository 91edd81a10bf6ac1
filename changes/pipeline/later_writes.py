"""Finds out from the outbox what has been written since a write that is being described."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from changes.capture import images, keys, outbox
from changes.capture.outbox import Write
from changes.capture.tables import Capture, captures
from changes.feeds import Source
from changes.models import Fingerprint
from changes.pipeline import stored
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.query_reads import Rows, as_text

# If more writes to a source's other tables are waiting, all their rows count as changed.
MOST_READ = 20_000


@dataclass
class Changes:
    """The batch's index of the last write to a table. A write beyond the batch has a higher one."""

    last: int = -1
    # The same, of the writes whose images cannot be read.
    last_unknown: int = -1
    # The same, for each value of the capture's anchor.
    last_with: dict[str | None, int] = field(default_factory=dict)


class LaterWrites:
    """For one batch. It makes its queries when they are first needed."""

    def __init__(self, writes: Sequence[Write]) -> None:
        self.writes = writes
        # By source, for the present part of the batch.
        self.own: dict[Source, Capture] = {}
        self.loaded: dict[Source, Sequence[LoadedWrite]] = {}
        self.records: dict[Source, dict[str, object]] = {}
        self.last_ids: dict[Source, dict[str, int]] = {}
        self.related: dict[Source, list[Write]] = {}
        self.changes: dict[Capture, Changes] = {}

    def expect(self, own: Capture, writes: Sequence[LoadedWrite]) -> None:
        """These are the next that it will be asked about. `own` has read their images."""
        self.own[own.source], self.loaded[own.source] = own, writes
        self.last_ids.pop(own.source, None)
        self.records.pop(own.source, None)

    def has_own(self, write: LoadedWrite) -> bool:
        """Whether the record's own row has been written again."""
        if (source := write.source) not in self.last_ids:
            row_keys = [it.write.row_key for it in self.loaded[source]]
            self.last_ids[source] = outbox.last_writes(source, row_keys)
        return self.last_ids[source].get(write.write.row_key, 0) > write.write.id

    def stored(self, write: LoadedWrite) -> object:
        """For a write that `has_own`: its record as it is now. None if that has been deleted."""
        if (source := write.source) not in self.records:
            row_ids = {it.row_id for it in self.loaded[source] if self.has_own(it)}
            self.records[source] = stored.read(source, keys.parse_all(source.model, row_ids))
        return self.records[source].get(write.row_id)

    def is_watched(self, write: LoadedWrite, rows: Rows) -> bool:
        return any(it.link and it.model is rows.model for it in captures(write.source).values())

    def has_related(self, write: LoadedWrite) -> bool:
        """Whether any table that the source watches may have been written."""
        watched = [it for it in captures(write.source).values() if it.link]
        return any(self.may_have_changed(write, Rows(it.model)) for it in watched)

    def may_have_changed(self, write: LoadedWrite, rows: Rows) -> bool:
        # The writes that came after a held one have left the outbox.
        if write.write.held_by:
            return True
        watching = [
            it
            for it in captures(write.source).values()
            if it.link and it.model is rows.model and self._was_firing(it, write.write.written)
        ]
        if not watching:
            return True
        if capture := next((it for it in watching if rows.field and it.anchor == rows.field), None):
            changes = self._changes(capture)
            return max(changes.last_unknown, changes.last_with.get(rows.value, -1)) > write.index
        return any(self._changes(it).last > write.index for it in watching)

    def _was_firing(self, capture: Capture, at: int) -> bool:
        return self._firing_since.get(capture.name, at + 1) <= at

    @cached_property
    def _firing_since(self) -> dict[str, int]:
        return dict(Fingerprint.objects.values_list("capture", "firing_since"))

    @cached_property
    def _indexes(self) -> dict[int, int]:
        return {write.id: index for index, write in enumerate(self.writes)}

    def _changes(self, capture: Capture) -> Changes:
        if capture not in self.changes:
            self.changes[capture] = self._read_changes(capture)
        return self.changes[capture]

    def _read_changes(self, capture: Capture) -> Changes:
        source, beyond = capture.source, len(self.writes)
        if source not in self.related:
            self.related[source] = outbox.of_related(source, MOST_READ)
        if len(self.related[source]) == MOST_READ:
            return Changes(beyond, beyond)
        writes = (it for it in self.related[source] if it.link == capture.link)
        indexed = sorted((self._indexes.get(it.id, beyond), it) for it in writes)
        changes = Changes(indexed[-1][0] if indexed else -1)
        imaged = [(n, it, image) for n, it in indexed for image in (it.old_image, it.new_image)]
        imaged = [it for it in imaged if it[2] and capture.anchor]
        anchors = images.read(capture, [image for *_, image in imaged], [capture.anchor])
        for (index, write, _), values in zip(imaged, anchors, strict=True):
            if isinstance(values, Exception) or write.schema_hash != capture.schema_hash:
                changes.last_unknown = index
            else:
                changes.last_with[as_text(values[0])] = index
        return changes
