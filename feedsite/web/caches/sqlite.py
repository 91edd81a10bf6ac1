"""A cache in a SQLite file, which the processes of one host share.

Unlike in Django's file and database caches, `add` and `incr` are atomic.
"""

import pickle
import random
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any

import orjson
from django.core.cache.backends.base import DEFAULT_TIMEOUT
from filelock import FileLock

from changes.utils.chunks import chunks
from feedsite.config import private_file
from feedsite.web.caches.batching import Add, BatchingCache, Incr

SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS entry (key TEXT PRIMARY KEY, value, expires REAL) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS entry_expires ON entry (expires);
"""
# Each is one step. The driver lets go of the GIL at every row, and then has to wait for it.
GET_NUMBERS = """SELECT json_group_object(
        entry.key, iif(typeof(entry.value) = 'integer', entry.value, NULL))
    FROM json_each(?) AS given CROSS JOIN entry ON entry.key = given.value WHERE expires > ?"""
SET_NUMBERS = """UPDATE entry SET value = given.value
    FROM json_each(?) AS given WHERE entry.key = given.key"""
# The chance that a new entry deletes those that have expired.
CULL_CHANCE = 0.001


class SQLiteCache(BatchingCache):
    """LOCATION is the file's path. A damaged file is deleted, and the next call makes a new one."""

    def __init__(self, path: str | Path, params: dict[str, Any]) -> None:
        super().__init__(params)
        self.path, self.thread = Path(path), threading.local()

    def add_many(self, calls: Sequence[Add]) -> list[bool]:
        keys = [self.make_key(key, version) for key, _, _, version in calls]
        with self._connection() as db:
            # Most keys are there already, and finding that out takes no lock.
            if len(_numbers(db, keys)) == len(set(keys)):
                return [False] * len(keys)
            db.execute("BEGIN IMMEDIATE")
            taken, rows, added = set(_numbers(db, keys)), [], []
            for key, (_, value, timeout, _) in zip(keys, calls, strict=True):
                added.append(key not in taken)
                if key not in taken and (expires := self._expiry(timeout)) > time.time():
                    taken.add(key)
                    rows.append((key, _encode(value), expires))
            _store(db, rows)
        return added

    def incr_many(self, calls: Sequence[Incr]) -> list[int | None]:
        keys = [self.make_key(key, version) for key, _, version in calls]
        with self._connection() as db:
            db.execute("BEGIN IMMEDIATE")
            numbers = {key: it for key, it in _numbers(db, keys).items() if it is not None}
            totals = []
            for key, (_, delta, _) in zip(keys, calls, strict=True):
                if key in numbers:
                    numbers[key] += delta
                totals.append(numbers.get(key))
            db.execute(SET_NUMBERS, [orjson.dumps(numbers).decode()])
        return totals

    def get(self, key: str, default: Any = None, version: int | None = None) -> Any:
        key = self.make_key(key, version)
        with self._connection() as db:
            query = "SELECT value FROM entry WHERE key = ? AND expires > ?"
            rows = db.execute(query, [key, time.time()]).fetchall()
        return _decode(rows[0][0]) if rows else default

    def set(
        self, key: str, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        key = self.make_key(key, version)
        with self._connection() as db:
            _store(db, [(key, _encode(value), self._expiry(timeout))])

    def touch(self, key: str, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        values = [self._expiry(timeout), self.make_key(key, version), time.time()]
        with self._connection() as db:
            query = "UPDATE entry SET expires = ? WHERE key = ? AND expires > ?"
            return db.execute(query, values).rowcount > 0

    def delete(self, key: str, version: int | None = None) -> bool:
        values = [self.make_key(key, version), time.time()]
        with self._connection() as db:
            query = "DELETE FROM entry WHERE key = ? AND expires > ?"
            return db.execute(query, values).rowcount > 0

    def clear(self) -> None:
        with self._connection() as db:
            db.execute("DELETE FROM entry")

    def _expiry(self, timeout: Any) -> float:
        expires = self.get_backend_timeout(timeout)
        return inf if expires is None else expires

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """This thread's own. A transaction that is begun in the block ends with it."""
        try:
            with (db := getattr(self.thread, "db", None) or self._open()):
                yield db
        except sqlite3.DatabaseError as error:
            self.thread.db = None
            # The plain class means damage.
            if type(error) is sqlite3.DatabaseError:
                for part in self.path.parent.glob(f"{self.path.name}*"):
                    part.unlink(missing_ok=True)
            raise

    def _open(self) -> sqlite3.Connection:
        # Switching to WAL fails at once, without waiting, when two connections try together.
        with FileLock(self.path.with_suffix(".lock"), mode=0o600, timeout=1):
            db = sqlite3.connect(private_file(self.path), timeout=1, isolation_level=None)
            db.executescript(SCHEMA)
        self.thread.db = db
        return db


def _numbers(db: sqlite3.Connection, keys: list[str]) -> dict[str, int | None]:
    """For each key that is there, its value if that is a whole number."""
    [(found,)] = db.execute(GET_NUMBERS, [orjson.dumps(keys).decode(), time.time()]).fetchall()
    return dict(orjson.loads(found))


def _store(db: sqlite3.Connection, rows: list[tuple[str, int | bytes, float]]) -> None:
    for some in chunks(rows):
        slots = ", ".join(["(?, ?, ?)"] * len(some))
        db.execute(f"INSERT OR REPLACE INTO entry VALUES {slots}", [*chain(*some)])
    if random.random() < CULL_CHANCE * len(rows):
        db.execute("DELETE FROM entry WHERE expires <= ?", [time.time()])


def _encode(value: Any) -> int | bytes:
    return value if type(value) is int and abs(value) < 2**63 else pickle.dumps(value)


def _decode(value: int | bytes) -> Any:
    return value if isinstance(value, int) else pickle.loads(value)
