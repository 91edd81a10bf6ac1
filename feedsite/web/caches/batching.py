"""Lets many callers of a cache's `add` and `incr` share a round trip or a transaction.

django-ratelimit counts one request at a time, and a shared read may have thousands of readers.
Each call runs in a greenlet, which waits for the cache's real answer while the others catch up.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from greenlet import getcurrent, greenlet

T = TypeVar("T")

# The arguments of `add` (key, value, timeout, version) and of `incr` (key, delta, version).
Add = tuple[str, Any, Any, int | None]
Incr = tuple[str, int, int | None]
# Takes the arguments of many calls, and gives their results in the same order.
Many = Callable[[Sequence[Any]], list[Any]]


def add_each(cache: BaseCache, calls: Sequence[Add]) -> list[bool]:
    return [cache.add(*call) for call in calls]


def incr_each(cache: BaseCache, calls: Sequence[Incr]) -> list[int | None]:
    """Gives None for a key that is missing."""
    totals: list[int | None] = []
    for call in calls:
        try:
            totals.append(cache.incr(*call))
        except ValueError:
            totals.append(None)
    return totals


class Caller(greenlet):
    """Runs one call of `together` after another, since a new greenlet costs as much as a call.

    It switches back with `(many, arguments)` to submit, and with `(None, result)` at the end.
    """

    def run(self, call: Callable[[], Any]) -> None:
        assert self.parent
        while True:
            call = self.parent.switch(None, call())


class Idle(threading.local):
    """A greenlet belongs to its thread."""

    def __init__(self) -> None:
        self.callers: list[Caller] = []


idle = Idle()


def submit(many: Many, arguments: Add | Incr) -> Any:
    """The result of one call. Inside `together`, it is sent with those of the other callers."""
    caller = getcurrent()
    if isinstance(caller, Caller) and caller.parent:
        return caller.parent.switch(many, arguments)
    return many([arguments])[0]


class BatchingCache(BaseCache):
    """Its `add` and `incr` go through `submit`. A subclass does many of them at once."""

    def add_many(self, calls: Sequence[Add]) -> list[bool]:
        raise NotImplementedError

    def incr_many(self, calls: Sequence[Incr]) -> list[int | None]:
        """Gives None for a key that is missing."""
        raise NotImplementedError

    def add(
        self, key: str, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        return bool(submit(self.add_many, (key, value, timeout, version)))

    def incr(self, key: str, delta: int = 1, version: int | None = None) -> int:
        if (total := submit(self.incr_many, (key, delta, version))) is None:
            raise ValueError(f"Key {key!r} not found.")
        return int(total)


def together(function: Callable[[str], T], items: Sequence[str]) -> list[T]:
    """Like `map`, but what the calls `submit` is sent in batches, in the items' order."""
    if len(items) == 1:
        return [function(items[0])]
    # Django keeps its caches in the context, and a greenlet would start with an empty one.
    context, callers = copy_context(), idle.callers
    results: dict[Caller, Any] = {callers.pop() if callers else Caller(): None for _ in items}
    ready: list[tuple[Caller, Any]] = []
    for caller, item in zip(results, items, strict=True):
        caller.gr_context = context
        ready.append((caller, partial(function, item)))
    while ready:
        batches: defaultdict[Many, dict[Caller, Any]] = defaultdict(dict)
        for caller, given in ready:
            many, value = caller.switch(given)
            (batches[many] if many else results)[caller] = value
        ready = []
        for many, calls in batches.items():
            ready += zip(calls, many(list(calls.values())), strict=True)
    callers += results
    return list(results.values())
