"""Counts requests for the rate limits: in Redis, else in a file that a host's workers share, else
in this process. A store that fails or is slow is left alone for a while.
"""

import logging
import random
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from feedsite.config import private_file

logger = logging.getLogger(__name__)

TIMEOUT = 0.25
SLOW_SECONDS, MOST_SLOW = 0.1, 4
RETRY_SECONDS = 5
MOST_IN_MEMORY = 100_000


# By key, what to add to each counter. The answer is their new totals, in the same order.
Amounts = Mapping[str, int]


class Store:
    def __init__(self, name: str, count: Callable[[Amounts, int], list[int]]) -> None:
        self.name, self.add = name, count
        self.slow_in_a_row, self.down_until = 0, 0.0

    def count(self, amounts: Amounts, seconds: int) -> list[int] | None:
        if (started := time.monotonic()) < self.down_until:
            return None
        try:
            totals = self.add(amounts, seconds)
        except Exception as error:
            self.give_up(f"has failed: {error!r}")
            return None
        is_slow = time.monotonic() - started > SLOW_SECONDS
        self.slow_in_a_row = self.slow_in_a_row + 1 if is_slow else 0
        if self.slow_in_a_row >= MOST_SLOW:
            self.give_up("is slow")
        return totals

    def give_up(self, why: str) -> None:
        if time.monotonic() >= self.down_until:
            logger.warning("Rate limits are counted without %s for now, which %s", self.name, why)
        self.down_until = time.monotonic() + RETRY_SECONDS


class Counters:
    def __init__(self, path: Path, redis_url: str) -> None:
        self.stores = [Store("Redis", InRedis(redis_url).count)] if redis_url else []
        self.stores.append(Store(path.name, InFile(path).count))
        self.in_memory: Counter[str] = Counter()

    def count(self, amounts: Amounts, seconds: int) -> list[int]:
        """Counters are kept for at least that long."""
        for store in self.stores:
            if totals := store.count(amounts, seconds):
                return totals
        if len(self.in_memory) >= MOST_IN_MEMORY:
            self.in_memory.clear()
        self.in_memory.update(amounts)
        return [self.in_memory[key] for key in amounts]


class InRedis:
    def __init__(self, url: str) -> None:
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        limits: Any = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
        self.redis = Redis.from_url(url, retry=Retry(NoBackoff(), 0), **limits)

    def count(self, amounts: Amounts, seconds: int) -> list[int]:
        together = self.redis.pipeline()
        for key, amount in amounts.items():
            together.incr(key, amount)
            together.expire(key, seconds)
        return list(together.execute()[::2])


class InFile(threading.local):
    """Each thread has a connection of its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: sqlite3.Connection | None = None

    def count(self, amounts: Amounts, seconds: int) -> list[int]:
        try:
            with (file := self.file or self._open()):
                return self._count(file, amounts, time.time() + seconds)
        except sqlite3.DatabaseError as error:
            self.file = None
            # The plain class means damage, and counts are not worth keeping.
            if type(error) is sqlite3.DatabaseError:
                for part in self.path.parent.glob(f"{self.path.name}*"):
                    part.unlink(missing_ok=True)
            raise

    def _count(self, file: sqlite3.Connection, amounts: Amounts, expires: float) -> list[int]:
        # Without RETURNING, so that an old SQLite beside PostgreSQL will do.
        file.executemany(
            "INSERT INTO counter VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET count = count + excluded.count",
            [(key, amount, expires) for key, amount in amounts.items()],
        )
        if random.random() < 0.001 * len(amounts):
            file.execute("DELETE FROM counter WHERE expires < ?", [time.time()])
        keys = ", ".join("?" * len(amounts))
        query = f"SELECT key, count FROM counter WHERE key IN ({keys})"
        totals = dict(file.execute(query, [*amounts]))
        return [totals[key] for key in amounts]

    def _open(self) -> sqlite3.Connection:
        # Switching to WAL fails at once, without waiting, when two connections try together.
        with FileLock(self.path.with_suffix(".lock"), mode=0o600, timeout=1):
            file = sqlite3.connect(private_file(self.path), timeout=1, isolation_level="IMMEDIATE")
            file.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF;"
                "CREATE TABLE IF NOT EXISTS counter"
                " (key TEXT PRIMARY KEY, count INTEGER, expires REAL) WITHOUT ROWID;"
                "CREATE INDEX IF NOT EXISTS expiry ON counter (expires)"
            )
        self.file = file
        return file
