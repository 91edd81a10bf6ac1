import sqlite3
from collections.abc import Iterable, Iterator

import orjson
from django.core.checks import CheckMessage, Error, Warning
from django.db import connection

OLDEST = (3, 35)

CLOCK = "CAST((julianday('now') - 2440587.5) * 86400000000 AS integer)"
# There is one writer at a time, and its transaction locks the whole database.
XACT, LOCK_ROW = "0", ""
BYTES_OF = "length(CAST({} AS blob))"
# SQLite's JSON ends a text at a NUL, so `as_json` escapes those and this undoes it.
TEXTS = """(SELECT replace(replace(value, char(1, 2), char(0)), char(1, 3), char(1)) AS value
    FROM json_each(%s))"""
AMONG = f"IN {TEXTS}"


def as_json(values: Iterable[str]) -> str:
    return orjson.dumps([it.replace("\1", "\1\3").replace("\0", "\1\2") for it in values]).decode()


def column_name(name: str) -> str:
    return name


def check() -> Iterator[CheckMessage]:
    if sqlite3.sqlite_version_info < OLDEST:
        message = f"Change feeds need SQLite 3.35 or later, not {sqlite3.sqlite_version}."
        yield Error(message, "Upgrade SQLite, or use PostgreSQL.", id="changes.E002")
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    if mode.upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        yield Warning(
            "Concurrent writers will fail with 'database is locked'.",
            "Add 'transaction_mode': 'IMMEDIATE' to the database's OPTIONS.",
            id="changes.W001",
        )
