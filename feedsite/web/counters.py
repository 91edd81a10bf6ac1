"""Counts requests for the rate limits: in a SQLite file that all workers share, or in Redis."""

import logging
import random
import sqlite3
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from feedsite.config import private_file

if TYPE_CHECKING:
    from redis import Redis

logger = logging.getLogger(__name__)

REDIS_TIMEOUT = 0.25
REDIS_RETRY_SECONDS = 5


class Counters(threading.local):
    """Each thread has connections of its own."""

    def __init__(self, path: Path, redis_url: str) -> None:
        self.path, self.redis_url = path, redis_url
        self.redis_down_until = 0.0

    def count(self, key: str, seconds: int) -> int:
        """Add one to a counter that is kept for at least that long, and return it."""
        shared = self.redis_url and time.monotonic() >= self.redis_down_until
        return (shared and self._count_in_redis(key, seconds)) or self._count_in_file(key, seconds)

    def _count_in_file(self, key: str, seconds: int) -> int:
        now = time.time()
        if random.random() < 0.001:
            self.file.execute("DELETE FROM counter WHERE expires < ?", [now])
        [(count,)] = self.file.execute(
            "INSERT INTO counter VALUES (?, 1, ?)"
            " ON CONFLICT (key) DO UPDATE SET count = count + 1 RETURNING count",
            [key, now + seconds],
        )
        return int(count)

    def _count_in_redis(self, key: str, seconds: int) -> int | None:
        from redis import RedisError

        try:
            both = self.redis.pipeline()
            both.incr(key)
            both.expire(key, seconds)
            return int(both.execute()[0])
        except RedisError as error:
            logger.warning("Redis is unavailable, so this host counts alone: %s", error)
            self.redis_down_until = time.monotonic() + REDIS_RETRY_SECONDS
            return None

    @cached_property
    def file(self) -> sqlite3.Connection:
        # Switching to WAL fails at once, without waiting, when two connections try together.
        with FileLock(self.path.with_suffix(".lock"), mode=0o600):
            file = sqlite3.connect(private_file(self.path), timeout=5, isolation_level=None)
            file.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
                "CREATE TABLE IF NOT EXISTS counter"
                " (key TEXT PRIMARY KEY, count INTEGER, expires REAL) WITHOUT ROWID;"
                "CREATE INDEX IF NOT EXISTS expiry ON counter (expires)"
            )
        return file

    @cached_property
    def redis(self) -> "Redis":
        # Imported here, since it adds megabytes to workers that mostly do without it.
        from redis import Redis

        return Redis.from_url(
            self.redis_url, socket_timeout=REDIS_TIMEOUT, socket_connect_timeout=REDIS_TIMEOUT
        )
