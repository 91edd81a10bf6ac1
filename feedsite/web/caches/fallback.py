"""A cache that uses the first of several others that works."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from django.core.cache import caches
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache

from feedsite.web.caches.batching import Add, BatchingCache, Incr, add_each, incr_each

logger = logging.getLogger(__name__)

T = TypeVar("T")

SLOW_SECONDS, MOST_SLOW = 0.1, 4
RETRY_SECONDS = 5


@dataclass
class Health:
    slow_in_a_row: int = 0
    down_until: float = 0


# By alias. Django makes a cache object for each thread, and one failure should warn them all.
health: defaultdict[str, Health] = defaultdict(Health)


class FallbackCache(BatchingCache):
    """LOCATION lists their aliases. One that fails or is slow is left alone for a while.

    They do not copy each other, so a change from one to another looks like an eviction.
    """

    def __init__(self, aliases: Sequence[str], params: dict[str, Any]) -> None:
        super().__init__(params)
        *self.preferred, (_, self.last) = [(alias, caches[alias]) for alias in aliases]

    def add_many(self, calls: Sequence[Add]) -> list[bool]:
        return self._use(lambda cache: getattr(type(cache), "add_many", add_each)(cache, calls))

    def incr_many(self, calls: Sequence[Incr]) -> list[int | None]:
        return self._use(lambda cache: getattr(type(cache), "incr_many", incr_each)(cache, calls))

    def get(self, key: str, default: Any = None, version: int | None = None) -> Any:
        return self._use(lambda cache: cache.get(key, default, version))

    def set(
        self, key: str, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        self._use(lambda cache: cache.set(key, value, timeout, version))

    def touch(self, key: str, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        return self._use(lambda cache: cache.touch(key, timeout, version))

    def delete(self, key: str, version: int | None = None) -> bool:
        return self._use(lambda cache: cache.delete(key, version))

    def clear(self) -> None:
        self._use(lambda cache: cache.clear())

    def _use(self, operation: Callable[[BaseCache], T]) -> T:
        for alias, cache in self.preferred:
            state = health[alias]
            if (started := time.monotonic()) < state.down_until:
                continue
            try:
                result = operation(cache)
            except Exception as error:
                _give_up(alias, f"has failed: {error!r}")
                continue
            is_slow = time.monotonic() - started > SLOW_SECONDS
            state.slow_in_a_row = state.slow_in_a_row + 1 if is_slow else 0
            if state.slow_in_a_row >= MOST_SLOW:
                _give_up(alias, "is slow")
            return result
        return operation(self.last)


def _give_up(alias: str, why: str) -> None:
    if time.monotonic() >= health[alias].down_until:
        logger.warning("Rate limits are counted without %s for now, which %s", alias, why)
    health[alias].down_until = time.monotonic() + RETRY_SECONDS
