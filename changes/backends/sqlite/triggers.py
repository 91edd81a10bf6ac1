"""SQLite's triggers. They call no function of ours, so they work in other programs too."""

import json
from collections.abc import Iterator
from typing import Any

from django.db import connection

from changes.backends.sqlite.conflicts import conflicts
from changes.backends.sqlite.dialect import CLOCK, XACT
from changes.capture import outbox
from changes.capture.keys import SEPARATOR
from changes.capture.tables import UNFIT, Capture, column_of
from changes.utils import catalog_cache
from changes.utils.catalog_cache import cached
from changes.utils.sql import literal, run

# SQLite refuses to drop a column that a trigger names, and a remade table has no triggers.
OBSTRUCT_ALTER_TABLE = True
PATTERN = f"changes_{'[0-9a-f]' * 16}_*"


@cached
def installed() -> set[str]:
    return {name.rpartition("_")[0] for name in _stored(PATTERN)}


def drop(name: str) -> None:
    catalog_cache.discard()
    for trigger in _stored(f"{name}_*"):
        run(f"DROP TRIGGER {trigger}")


@cached
def columns(table: str) -> dict[str, Any]:
    """Each column's type and NOT NULL flag. Empty if there is no such table."""
    rows = run(
        'SELECT x.name, x.type, x."notnull"'
        " FROM sqlite_master AS m, pragma_table_xinfo(m.name) AS x"
        " WHERE m.type = 'table' AND m.name = %s COLLATE NOCASE",
        [table.strip('"')],
    )
    return {name: rest for name, *rest in rows}


def storage(table: str) -> object:
    return None


def is_firing(capture: Capture) -> bool:
    stored, wanted = _stored(f"{capture.name}_*"), Triggers(capture, "")
    # A unique index that is newer than the triggers lets a REPLACE remove rows unseen.
    clashes = conflicts(capture.table, wanted.present).given
    return stored.keys() == wanted.statements().keys() and all(
        clash in stored[f"{capture.name}_noteinsert"] for clash in clashes
    )


def can_install() -> bool:
    return bool(columns("changes_outbox"))


@cached
def is_current(capture: Capture, schema_hash: str) -> bool:
    return _stored(f"{capture.name}_*") == Triggers(capture, schema_hash).statements()


def install(capture: Capture, schema_hash: str) -> None:
    drop(capture.name)
    for statement in Triggers(capture, schema_hash).statements().values():
        run(statement)


def would_stall(capture: Capture) -> bool:
    """Nobody queues behind a connection that waits for the write lock."""
    return False


def faults() -> Iterator[str]:
    return iter(())


def _stored(pattern: str) -> dict[str, str]:
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND name GLOB %s"
    return dict(run(query, [pattern]))


class Triggers:
    def __init__(self, capture: Capture, schema_hash: str) -> None:
        self.capture = capture
        self.table = connection.ops.quote_name(capture.table)
        # In the middle of a migration, some of the model's columns may be missing.
        self.present = list(columns(capture.table))
        there = {name.lower() for name in self.present}
        self.copied, self.compared = (
            [name for name in map(column_of, fields) if name.lower() in there]
            for fields in (capture.fields, capture.compared or ())
        )
        # If the image lacks a column, `UNFIT` makes numbering describe the stored row instead.
        self.schema_hash = schema_hash if len(self.copied) == len(capture.fields) else UNFIT
        self.key = [n for n in map(column_of, capture.key_fields) if n in self.copied] or ["rowid"]
        self.names = [literal(capture.source.feed.name), literal(capture.source.name)]
        self.names.append(literal(capture.link))

    def statements(self) -> dict[str, str]:
        same_key, table = _same(self.key, "OLD", "NEW"), self.table
        # Another trigger may have fired first, and written the row again.
        stored = f"EXISTS (SELECT 1 FROM {table} WHERE {{}})"
        overtaken = "NOT " + stored.format(
            f"{_is(self.key, table, 'NEW')} AND {_same(self.copied or self.key, table, 'NEW')}"
        )
        insert = f"{self.append('insert', '', 'NEW', overtaken)};"
        delete = f"{self.append('delete', 'OLD', '', stored.format(_is(self.key, table, 'OLD')))};"
        update = f"{self.append('update', 'OLD' * self.capture.copies_old, 'NEW', overtaken)};"
        changed = f" AND NOT ({_same(self.compared, 'OLD', 'NEW')})" if self.compared else ""

        # REPLACE deletes conflicting rows without firing a trigger. So a BEFORE trigger notes those
        # rows, and an AFTER trigger turns the notes into deletes if the write goes through.
        noted = "operation = 'conflict' AND feed = {} AND source = {} AND link = {}"
        noted = noted.format(*self.names)
        any_noted = f"EXISTS (SELECT 1 FROM changes_outbox WHERE {noted})"
        forget = f"DELETE FROM changes_outbox WHERE {noted}"
        confirm = f"UPDATE changes_outbox SET operation = 'delete' WHERE {noted};"
        given, by_default, unique = conflicts(self.capture.table, self.present)
        clashes = [*given, *by_default]
        others = [f"{clash} AND NOT ({_is(self.key, table, 'OLD')})" for clash in clashes]
        moved = f"NOT ({_same(unique or self.key, 'OLD', 'NEW')})"

        def note(conditions: list[str]) -> tuple[str, str]:
            found = " OR ".join([any_noted, *map(stored.format, conditions)])
            key = ", ".join(f'"{name}"' for name in self.key)
            rows = " UNION ".join(f"SELECT {key} FROM {table} WHERE {c}" for c in conditions)
            select = f"{self.append('conflict', table, '', 'true')} FROM {table}"
            return found, f"{forget}; {select} WHERE ({key}) IN ({rows});" if rows else f"{forget};"

        in_the_way, note_them = note(others)
        triggers = {
            "noteinsert": ("BEFORE INSERT", *note(clashes)),
            "noteupdate": ("BEFORE UPDATE", f"{moved} AND ({in_the_way})", note_them),
            "replaceinsert": ("AFTER INSERT", any_noted, confirm),
            "replaceupdate": ("AFTER UPDATE", f"{moved} AND {any_noted}", confirm),
            "insert": ("AFTER INSERT", "true", insert),
            "update": ("AFTER UPDATE", same_key + changed, update),
            "rekey": ("AFTER UPDATE", f"NOT ({same_key})", delete + insert),
            # With recursive_triggers on, REPLACE fires this trigger, so drop the row's note.
            "delete": (
                "AFTER DELETE",
                "true",
                f"{forget} AND row_key = {self.row_key('OLD')}; {delete}",
            ),
        }
        name = self.capture.name
        return {
            f"{name}_{suffix}": f"CREATE TRIGGER {name}_{suffix} {event} ON {table}"
            f" WHEN {when} BEGIN {body} END"
            for suffix, (event, when, body) in triggers.items()
        }

    def append(self, operation: str, old: str, new: str, unsure: str) -> str:
        return (
            f"INSERT INTO changes_outbox ({outbox.COLUMNS}) SELECT {', '.join(self.names)},"
            f" '{operation}', {self.row_key(new or old)}, {self.image(old)}, {self.image(new)},"
            f" '{self.schema_hash}', {unsure}, '', {XACT}, {CLOCK}"
        )

    def row_key(self, row: str) -> str:
        values = [f'{row}."{name}"' for name in self.key]
        texts = [f"iif(typeof({v}) = 'blob', hex({v}), ifnull({v}, '') || '')" for v in values]
        return f" || char({ord(SEPARATOR)}) || ".join(texts)

    def image(self, row: str) -> str:
        if not row:
            return "''"
        # Build the JSON by hand: with trusted_schema off, some versions refuse JSON functions.
        parts = []
        for n, name in enumerate(self.copied):
            parts.append(literal(f"{',' if n else '[{'}{json.dumps(name)}:"))
            parts.append(_as_json(f'{row}."{name}"'))
        return _joined([*(parts or ["'[{'"]), "'}]'"])


def _as_json(value: str) -> str:
    """SQL for `value` as JSON, with control characters left unescaped.

    Blobs and reals become tagged pairs, since JSON has no blob and would round a real.
    """
    return (
        f"CASE typeof({value})"
        rf""" WHEN 'text' THEN '"' || replace(replace({value}, '\', '\\'), '"', '\"') || '"'"""
        f""" WHEN 'blob' THEN '["blob","' || hex({value}) || '"]'"""
        f""" WHEN 'real' THEN '["real","' || quote({value}) || '"]'"""
        f" ELSE ifnull({value}, 'null') END"
    )


def _joined(parts: list[str]) -> str:
    """Concatenate as a balanced tree. A chain recopies its start, and may be only 1,000 deep."""
    half = len(parts) // 2
    return f"({_joined(parts[:half])} || {_joined(parts[half:])})" if half else parts[0]


def _is(names: list[str], one: str, other: str, collation: str = "") -> str:
    return " AND ".join(f'{one}."{name}" IS {other}."{name}"{collation}' for name in names)


def _same(names: list[str], one: str, other: str) -> str:
    """SQL that compares two rows byte for byte, even in a column that ignores case."""
    return _is(names, one, other, " COLLATE BINARY")
