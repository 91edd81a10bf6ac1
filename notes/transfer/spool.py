"""Holds a checked import on disk, so that it can be put in order in little memory."""

import json
import pickle
import sqlite3
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from changes.utils.chunks import chunks
from notes.content import as_text
from notes.models import LINKS
from notes.transfer.lines import Line, bad_line

SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16000;
    CREATE TABLE note (
        line INTEGER, id TEXT UNIQUE, origin TEXT UNIQUE, revision TEXT, time TEXT,
        derived_from TEXT, request TEXT, note BLOB, withdrawal BLOB);
    CREATE TABLE report (
        line INTEGER, id TEXT UNIQUE, origin TEXT, revision TEXT,
        note_id TEXT, note_origin TEXT, report BLOB);
    CREATE TABLE author (id TEXT PRIMARY KEY, label TEXT) WITHOUT ROWID;
    CREATE TABLE unnamed (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE place (note INTEGER UNIQUE, time TEXT);
"""
# Sorts a note at its own time, or at that of a note it is linked to, if that is later.
PLACE = """
    INSERT INTO place SELECT rowid, max(time, (
        SELECT coalesce(max(place.time), '') FROM note JOIN place ON place.note = note.rowid
        WHERE note.origin IN (child.derived_from, child.request)
    )) FROM note AS child WHERE rowid = ?
"""
# A chunk ends early at this size, since one line may be a megabyte.
CHUNK_BYTES = 8 * 1024 * 1024


class Entry(NamedTuple):
    """What the file says of one note: the note, its withdrawal, or both."""

    note: Line | None
    withdrawal: Line | None

    @property
    def identity(self) -> Line:
        return self.note or self.withdrawal or {}

    @property
    def scopes(self) -> Line:
        return self.note or self.identity.get("feed_scopes", {})

    def bare_withdrawal(self) -> Line:
        """The withdrawal, less any field of its own that repeats one of the note's."""
        assert self.withdrawal
        own = json.loads(self.withdrawal["extra"] or "{}")
        repeated = json.loads(self.note["extra"] or "{}") if self.note else {}
        return self.withdrawal | {"extra": as_text({k: own[k] for k in own if k not in repeated})}


class Spool:
    def __init__(self) -> None:
        # With no name, SQLite makes a private file that goes when this process does.
        self.db = sqlite3.connect("")
        self.db.executescript(SCHEMA)
        self.largest = 1
        self.last_created_at = ""
        self.add_author = lru_cache(10_000)(partial(self._insert, "author"))

    def close(self) -> None:
        self.db.close()

    @property
    def chunk(self) -> int:
        return max(1, min(1000, CHUNK_BYTES // self.largest))

    def add(self, number: int, type: str, line: Line) -> None:
        blob = pickle.dumps(line)
        self.largest = max(self.largest, len(blob))
        actor_id = line.get("feed_scopes", line).get("actor_id")
        if actor_id and line.get("feed_author_erased"):
            self._insert("unnamed", [actor_id])
        elif label := line.get("author"):
            self.add_author((line["actor_id"], label))
        row = [number, line["id"], line["origin"], line["revision"]]
        if type == "report":
            row += [line.get("note_id"), line.get("note_origin"), blob]
            if not self._insert("report", row):
                self._check_twins(number, line, "report FROM report WHERE id = :id")
            return
        links = line if type == "note" else line.get("feed_scopes", {})
        if type == "note":
            time = self.last_created_at = line["created_at"]
        else:
            # It does not say when its note was made. This keeps its place in a sorted file.
            time = min(self.last_created_at, line["withdrawn_at"])
        row += [time, *((links.get(name) or {}).get("origin") for name in LINKS)]
        if not self._insert("note", [*row, blob, None] if type == "note" else [*row, None, blob]):
            self._check_twins(number, line, f"{type} FROM note WHERE id = :id OR origin = :origin")
            self.db.execute(
                f"UPDATE note SET {type} = ?, derived_from = coalesce(derived_from, ?),"
                " request = coalesce(request, ?) WHERE id = ?",
                [blob, *row[-2:], line["id"]],
            )

    def _insert(self, table: str, row: Sequence[Any]) -> int:
        return self.db.execute(
            f"INSERT OR IGNORE INTO {table} VALUES ({_slots(row)})", row
        ).rowcount

    def _check_twins(self, number: int, line: Line, query: str) -> None:
        """A line may repeat an earlier one, or be the other half of a note and its withdrawal."""
        twins = self.db.execute(f"SELECT line, id, origin, revision, {query}", line).fetchall()
        for first, *identity, blob in twins:
            same = identity == [line["id"], line["origin"], line["revision"]]
            if not same or (blob and pickle.loads(blob) != line):
                raise bad_line(number, f"It contradicts line {first}, which has its id or origin.")

    def labels(self, actor_ids: list[str]) -> dict[str, str]:
        query = f"SELECT id, label FROM author WHERE id IN ({_slots(actor_ids)})"
        query += " AND id NOT IN unnamed"
        return dict(self.db.execute(query, actor_ids))

    def unnamed(self) -> Iterator[list[str]]:
        """The accounts whose labels were erased."""
        return chunks(id for (id,) in self.db.execute("SELECT id FROM unnamed"))

    def size(self) -> int:
        [(count,)] = self.db.execute("SELECT (SELECT count(*) FROM note) + count(*) FROM report")
        return int(count)

    def identities(self, table: str) -> Iterator[list[Any]]:
        rows = self.db.execute(f"SELECT line, id, origin, revision FROM {table}")
        return chunks(rows, self.chunk)

    def line(self, table: str, id: str) -> Line | None:
        [(blob,)] = self.db.execute(f"SELECT {table} FROM {table} WHERE id = ?", [id])
        return pickle.loads(blob) if blob else None

    def reports_on_other_notes(self) -> Iterator[list[Any]]:
        """The line, note id and note origin of each report whose note is not in the file."""
        self.db.executescript("""
            UPDATE report SET note_origin = (SELECT origin FROM note WHERE id = report.note_id)
            WHERE note_origin IS NULL;
            CREATE INDEX report_note ON report (note_origin);
        """)
        return chunks(
            self.db.execute(
                "SELECT line, note_id, note_origin FROM report"
                " WHERE NOT EXISTS (SELECT 1 FROM note WHERE origin = report.note_origin)"
            )
        )

    def entries(self) -> Iterator[list[Entry]]:
        for rows in chunks(self._oldest_first(), self.chunk):
            query = f"SELECT rowid, note, withdrawal FROM note WHERE rowid IN ({_slots(rows)})"
            blobs = {row: pair for row, *pair in self.db.execute(query, rows)}
            yield [Entry(*(blob and pickle.loads(blob) for blob in blobs[row])) for row in rows]

    def reports(self, note_origins: list[str] | None = None) -> Iterator[list[Line]]:
        where = "" if note_origins is None else f"WHERE note_origin IN ({_slots(note_origins)})"
        rows = self.db.execute(f"SELECT report FROM report {where}", note_origins or ())
        return chunks((pickle.loads(blob) for (blob,) in rows), self.chunk)

    def _oldest_first(self) -> Iterator[int]:
        """Row numbers by time, since a search stops early only if keys follow times."""
        self.db.executemany(PLACE, ((row,) for row in self._parents_first()))
        # Times are in UTC, so they sort as text.
        return (row for (row,) in self.db.execute("SELECT note FROM place ORDER BY time, rowid"))

    def _parents_first(self) -> Iterator[int]:
        """Row numbers in the file's order, except that a note follows those it is linked to."""
        parents = array("i", [0, 0])
        found = "coalesce((SELECT rowid FROM note WHERE origin = child.{}), 0)"
        columns = ", ".join(found.format(name) for name in LINKS)
        for pair in self.db.execute(f"SELECT {columns} FROM note AS child ORDER BY rowid"):
            parents.extend(pair)
        # Row 0 stands for no parent. Marking on the way up breaks a circle of links.
        reached = bytearray(len(parents) // 2)
        reached[0] = True
        for start in range(len(reached)):
            path = array("i", [] if reached[start] else [start])
            while path:
                reached[row := path[-1]] = True
                waiting = [
                    parent for parent in parents[2 * row : 2 * row + 2] if not reached[parent]
                ]
                if waiting:
                    path.append(waiting[0])
                else:
                    yield path.pop()


def _slots(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))
