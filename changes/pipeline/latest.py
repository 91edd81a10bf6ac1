"""Each record's latest description, as the pipeline reads it and as it is stored."""

from collections.abc import Collection
from typing import Any, NamedTuple

from django.db.models import F, OuterRef, Q, Subquery, TextField, Value
from django.db.models.functions import Coalesce, NullIf

from changes.backends import backend
from changes.backends.base import DESCRIPTION_COLUMNS
from changes.feeds import Source
from changes.models import Description, Event, RecordState, TombstoneState
from changes.pipeline.tombstones import Tombstone
from changes.utils import sql
from changes.utils.among import among


class Latest(NamedTuple):
    """What readers were last told of a record. `Description` explains the fields."""

    record_id: str
    scope_keys: str
    state: int
    digest: str
    tombstone: Tombstone
    place: int | None = None
    audience: str = ""
    event_copy: str = ""
    # Not stored. Within a batch, the id of the event that it is to get its place from.
    event_uid: str = ""

    @property
    def is_in_snapshot(self) -> bool:
        return bool(self.audience)

    @property
    def is_forgotten(self) -> bool:
        return self.state in (RecordState.FORGOTTEN, RecordState.RESTORED)

    @property
    def can_be_deleted(self) -> bool:
        # A snapshot's readers get a bare deletion if need be.
        return bool(self.audience) or self.tombstone.state != TombstoneState.FAILED

    def row(self, source: str, row_id: str, place: int | None) -> tuple[Any, ...]:
        """For `Append.descriptions`."""
        record_id, scope_keys, state, digest, (tombstone_state, json), _, audience, copy, _ = self
        stored = (source, row_id, record_id, scope_keys, state, digest, tombstone_state, json)
        return *stored, place, audience, copy


def load(source: Source, row_ids: Collection[str]) -> dict[str, Latest]:
    if source.append_only or not row_ids:
        return {}
    wanted = [source.feed.name, source.name, backend.dialect.as_json(row_ids)]
    rows = sql.run(backend.log.DESCRIPTIONS, wanted)
    return {
        row_id: Latest(id, scopes, state, digest, Tombstone(kind, json), place, audience, copy)
        for row_id, id, scopes, state, digest, kind, json, place, audience, copy in rows
    }


def save(source: Source, row_id: str, it: Latest) -> None:
    """Outside a batch. The caller has locked the head, and gives it a new revision."""
    values = dict(zip(DESCRIPTION_COLUMNS.split(", "), it.row("", "", it.place)[2:], strict=True))
    Description.objects.update_or_create(
        values, feed=source.feed.name, source=source.name, row_id=row_id
    )


class Shown(NamedTuple):
    record_id: str
    place: int
    audience: str
    scope_keys: str
    payload: str


def events_of(feed: str, source: str, record_ids: set[str]) -> list[Shown]:
    """The snapshot's event for each of these records that it has."""
    event = Event.objects.filter(feed=feed, position=OuterRef("place")).values("payload")
    payload = Coalesce(NullIf("event_copy", Value("")), Subquery(event), output_field=TextField())
    rows: Any = Description.objects.filter(feed=feed, source=source, place__isnull=False)
    rows = rows.annotate(payload=payload).values_list(*Shown._fields)
    # Only the row id has an index, and most records' ids equal that.
    found = [*map(Shown._make, rows.filter(among("row_id", record_ids), row_id=F("record_id")))]
    if rest := record_ids - {it.record_id for it in found}:
        found += map(Shown._make, rows.filter(among("record_id", rest)))
    return found


def copy_events(feed: str, places: Q) -> None:
    """Call it before deleting or erasing events, so that the snapshot keeps those that it serves.

    The caller has locked the head, and gives it a new revision.
    """
    event = Event.objects.filter(feed=feed, position=OuterRef("place")).values("payload")
    Description.objects.filter(places, feed=feed, event_copy="").update(event_copy=Subquery(event))
