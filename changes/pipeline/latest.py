"""Reads and writes each record's latest description."""

from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from django.db import connection

from changes.feeds import Source
from changes.models import Description, SnapshotEntry
from changes.pipeline.answers import NoTombstone
from changes.utils import sql
from changes.utils.among import AMONG, as_json
from changes.utils.statements import Statements

COLUMNS = ("record_id", "scope_keys", "digest", "deletion", "place", "audience", "payload")


class NoDigest(StrEnum):
    """Stored in place of a digest. It matches no state, so the record is sent again."""

    # It could not be described.
    FAILED = ""
    # Another record's deletion took its key from readers.
    LOST = "lost"
    # Its creation was skipped, so its next write is described as one.
    UNANNOUNCED = "unannounced"
    # It was forgotten while hidden. Nothing more is stored until it is written or becomes visible.
    FORGOTTEN = "forgotten"
    # It was forgotten, and a restore has brought it back. Only a write to it publishes it again.
    RESTORED = "restored"


class Latest(NamedTuple):
    """What readers were last told of a record: the `COLUMNS` of a `Description`."""

    record_id: str
    scope_keys: str
    digest: str
    tombstone: str
    place: int | None = None
    audience: str = ""
    payload: str = ""
    # Not stored. Until the batch is appended, the id of the event whose position is its place.
    event_uid: str = ""

    @property
    def is_forgotten(self) -> bool:
        return self.digest in (NoDigest.FORGOTTEN, NoDigest.RESTORED)

    @property
    def can_be_deleted(self) -> bool:
        # A snapshot's readers get a bare deletion if need be.
        return self.tombstone != NoTombstone.FAILED or bool(self.payload)


def load(source: Source, row_ids: Collection[str]) -> dict[str, Latest]:
    if source.append_only or not row_ids:
        return {}
    columns = f"SELECT row_id, {', '.join(COLUMNS)} FROM changes_description"
    query = f"{columns} WHERE feed = %s AND source = %s AND row_id {AMONG['sqlite']}"
    if connection.vendor == "postgresql":
        # Key by key, or until it has statistics PostgreSQL may read all the source's descriptions.
        query = f"""SELECT found.* FROM (SELECT %s AS feed, %s AS source) AS given,
            json_array_elements_text(%s) AS wanted, LATERAL ({columns}
                WHERE feed = given.feed AND source = given.source AND row_id = wanted LIMIT 1
            ) AS found"""
    rows = sql.run(query, [source.feed.name, source.name, as_json(row_ids)])
    return {row_id: Latest(*rest) for row_id, *rest in rows}


def save(
    source: Source,
    old: Mapping[str, Latest],
    new: Mapping[str, Latest | None],
    statements: Statements,
) -> None:
    """Replace these records' descriptions, and their entries in the snapshot's scopes."""
    names = (source.feed.name, source.name)
    table, key, stored = Description._meta.db_table, ("feed", "source", "row_id"), len(COLUMNS)
    statements.delete(table, key, [(*names, row_id) for row_id, it in new.items() if not it])
    rows = [(*names, row_id, *it[:stored]) for row_id, it in new.items() if it]
    statements.upsert(table, key, COLUMNS, rows)
    before, after = _entries(map(old.get, new)), _entries(new.values())
    table = SnapshotEntry._meta.db_table
    statements.delete(table, ("key", "place"), list(before - after))
    statements.insert(table, ("key", "place", "feed"), [(*e, names[0]) for e in after - before])


def _entries(descriptions: Iterable[Latest | None]) -> set[tuple[str, int]]:
    return {
        (key, it.place)
        for it in descriptions
        if it and it.place is not None
        for key in it.scope_keys.split()
    }
