"""Each record's latest description, as the pipeline reads it and as it is stored."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from django.db.models import OuterRef, Q, Subquery

from changes.backends import backend
from changes.backends.base import DESCRIPTION_COLUMNS
from changes.feeds import Source
from changes.models import Description, Event, RecordState, TombstoneState
from changes.pipeline.tombstones import Tombstone
from changes.utils import sql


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
    # Not stored. Until its draft is appended, the id of the event whose position is its place.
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

    def columns(self) -> tuple[Any, ...]:
        """Its `DESCRIPTION_COLUMNS`."""
        return *self[:4], *self.tombstone, *self[5:8]


def load(source: Source, row_ids: Collection[str]) -> dict[str, Latest]:
    if source.append_only or not row_ids:
        return {}
    wanted = [source.feed.name, source.name, backend.dialect.as_json(row_ids)]
    return {
        row[0]: Latest._make((*row[1:5], Tombstone._make(row[5:7]), *row[7:], ""))
        for row in sql.run(backend.log.DESCRIPTIONS, wanted)
    }


def save(source: Source, row_id: str, it: Latest) -> None:
    """Outside a batch. The caller has locked the head, and gives it a new revision."""
    values = dict(zip(DESCRIPTION_COLUMNS.split(", "), it.columns(), strict=True))
    Description.objects.update_or_create(
        values, feed=source.feed.name, source=source.name, row_id=row_id
    )


def snapshot_entries(descriptions: Iterable[Latest | None]) -> set[tuple[str, int]]:
    return {
        (key, it.place)
        for it in descriptions
        if it and it.place is not None
        for key in it.scope_keys.split()
    }


def copy_events(feed: str, places: Q) -> None:
    """Call it before deleting or erasing events, so that the snapshot keeps those that it serves.

    The caller has locked the head, and gives it a new revision.
    """
    event = Event.objects.filter(feed=feed, position=OuterRef("place")).values("payload")
    Description.objects.filter(places, feed=feed, event_copy="").update(event_copy=Subquery(event))
