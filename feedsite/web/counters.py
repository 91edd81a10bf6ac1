"""The cache that django-ratelimit counts in: a SQLite file that all workers share, or Redis.

It offers only what counting needs. `add` always declines, so that each request costs one atomic
`incr`, which starts the counter too.
"""

import logging
import random
import sqlite3
import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from django.core.cache.backends.base import BaseCache
from filelock import FileLock

from feedsite.config import private_file

if TYPE_CHECKING:
    from redis import Redis

logger = logging.getLogger(__name__)

REDIS_TIMEOUT = 0.25
REDIS_RETRY_SECONDS = 5


class Counters(BaseCache):
    """Django gives each thread an instance of its own."""

    def __init__(self, location: str, params: dict[str, Any]) -> None:
        super().__init__(params)
        self.path = Path(location)
        self.redis_url: str = params["OPTIONS"]["redis_url"]
        self.redis_down_until = 0.0
        self.lifetime = 0

    def add(self, key: Any, value: Any, timeout: Any = None, version: int | None = None) -> bool:
        self.lifetime = timeout
        return False

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        shared = self.redis_url and time.monotonic() >= self.redis_down_until
        return (shared and self._count_in_redis(key)) or self._count_in_file(key)

    def clear(self) -> None:
        self.file.execute("DELETE FROM counter")

    def _count_in_file(self, key: str) -> int:
        now = time.time()
        if random.random() < 0.001:
            self.file.execute("DELETE FROM counter WHERE expires < ?", [now])
        [(count,)] = self.file.execute(
            "INSERT INTO counter VALUES (?, 1, ?)"
            " ON CONFLICT (key) DO UPDATE SET count = count + 1 RETURNING count",
            [key, now + self.lifetime],
        )
        return int(count)

    def _count_in_redis(self, key: str) -> int | None:
        from redis import RedisError

        try:
            both = self.redis.pipeline()
            both.incr(key)
            both.expire(key, self.lifetime)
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
