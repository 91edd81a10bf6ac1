"""Holds a checked import on disk, so that it can be put in order in little memory."""

import pickle
import sqlite3
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from changes.chunks import chunks
from notes.models import LINKS
from notes.transfer.lines import Line, bad_line

SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32000;
    CREATE TABLE note (
        line INTEGER, id TEXT UNIQUE, origin TEXT UNIQUE, revision TEXT,
        derived_from TEXT, request TEXT, note BLOB, withdrawal BLOB);
    CREATE TABLE report (
        line INTEGER, id TEXT UNIQUE, origin TEXT, revision TEXT,
        note_id TEXT, note_origin TEXT, report BLOB);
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


class Spool:
    def __init__(self) -> None:
        # With no name, SQLite makes a private file that goes when this process does.
        self.db = sqlite3.connect("")
        self.db.executescript(SCHEMA)
        self.largest = 1

    def close(self) -> None:
        self.db.close()

    @property
    def chunk(self) -> int:
        return max(1, min(1000, CHUNK_BYTES // self.largest))

    def add(self, number: int, type: str, line: Line) -> None:
        blob = pickle.dumps(line)
        self.largest = max(self.largest, len(blob))
        identity = (line["id"], line["origin"], line["revision"])
        if type == "report":
            table, rest = "report", [line.get("note_id"), line.get("note_origin")]
        else:
            links = line if type == "note" else line.get("feed_scopes", {})
            table, rest = "note", [(links.get(name) or {}).get("origin") for name in LINKS]
        others = "note_id, note_origin" if type == "report" else ", ".join(LINKS)
        inserted = self.db.execute(
            f"INSERT OR IGNORE INTO {table} (line, id, origin, revision, {others}, {type})"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            [number, *identity, *rest, blob],
        )
        if inserted.rowcount:
            return
        same = "id = ?1" if type == "report" else "id = ?1 OR origin = ?2"
        for first, stored, *other in self.db.execute(
            f"SELECT line, {type}, id, origin, revision FROM {table} WHERE {same}",
            identity[: same.count("?")],
        ).fetchall():
            if tuple(other) != identity or (stored and pickle.loads(stored) != line):
                raise bad_line(number, f"It contradicts line {first}, which has its id or origin.")
        if type != "report":
            self.db.execute(
                f"UPDATE note SET {type} = ?, derived_from = coalesce(derived_from, ?),"
                " request = coalesce(request, ?) WHERE id = ?",
                [blob, *rest, line["id"]],
            )

    def size(self) -> int:
        [(count,)] = self.db.execute("SELECT (SELECT count(*) FROM note) + count(*) FROM report")
        return int(count)

    def identities(self, table: str) -> Iterator[list[Any]]:
        return chunks(self.db.execute(f"SELECT line, id, origin, revision FROM {table}"))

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
        for rows in chunks(self._parents_first(), self.chunk):
            query = f"SELECT rowid, note, withdrawal FROM note WHERE rowid IN ({_slots(rows)})"
            blobs = {row: pair for row, *pair in self.db.execute(query, rows)}
            yield [Entry(*(blob and pickle.loads(blob) for blob in blobs[row])) for row in rows]

    def reports(self, note_origins: list[str] | None = None) -> Iterator[list[Line]]:
        where = "" if note_origins is None else f"WHERE note_origin IN ({_slots(note_origins)})"
        rows = self.db.execute(f"SELECT report FROM report {where}", note_origins or ())
        return chunks((pickle.loads(blob) for (blob,) in rows), self.chunk)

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


def _slots(values: list[Any]) -> str:
    return ", ".join("?" * len(values))
