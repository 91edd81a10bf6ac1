"""Runs a project's functions so that one which fails or hangs spoils only its own call.

They run on another thread, in the caller's transaction, while the caller watches the time.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

from django.db import connections

from changes.backends import backend
from changes.feeds import Feed, Source
from changes.pipeline.environment import describing
from changes.utils import sql
from changes.utils.shared_connection import SharedConnection

T = TypeVar("T")
U = TypeVar("U")

# For one write: while others wait for it, and while nobody does.
SECONDS, LONG_SECONDS = 2.0, 20.0
# A write that takes longer than the first is slow. A backlog may lose the second to slow writes.
SLOW_SECONDS, ALLOWANCE_SECONDS = 0.2, 3.0
# An abandoned call may still load what later calls need. After this long it is stopped.
STOP_SECONDS = 60.0
TICK_SECONDS = 0.025

# The threads of abandoned calls that have not returned yet.
abandoned: set[threading.Thread] = set()


class TooSlow(Exception):
    """The function did not return in time."""


class NotTried(TooSlow):
    """There was no time left to call the function."""


@dataclass
class TimeLimit:
    """How long each write may take, and how long all the slow ones may take together."""

    seconds: float
    # By source, the seconds that slow writes have taken since the feed last had no backlog. None if
    # there is no limit on that.
    lost: dict[str, float] | None

    def is_over(self, source: Source, seconds: float) -> bool:
        """Call it at each tick of a call, with the call's time so far."""
        if seconds > SLOW_SECONDS and self.lost is not None:
            uncounted = TICK_SECONDS if seconds > SLOW_SECONDS + TICK_SECONDS else seconds
            self.lost[source.name] = self.lost.get(source.name, 0) + uncounted
        return seconds > self.seconds or (seconds > SLOW_SECONDS and self.is_spent(source))

    def is_spent(self, source: Source) -> bool:
        """Whether the source's writes are to be held without a try."""
        lost = self.lost
        return bool(lost and source.name in lost and sum(lost.values()) > ALLOWANCE_SECONDS)


def after(limit: float) -> Callable[[Any, float], bool]:
    return lambda item, seconds: seconds > limit


def call_each(
    feed: Feed,
    items: Iterator[T],
    call: Callable[[T], U],
    collect: Callable[[T, U | BaseException], None],
    is_late: Callable[[T, float], bool],
    is_safe: Callable[[T], bool] = lambda item: False,
) -> None:
    """Give `collect` each item with its result, what it raised, or `TooSlow`.

    `call` may outlive this, so it must change nothing. Raises if the transaction is lost, a query
    timed out on a lock, or the database hides rows: none of these is the fault of one item.

    `is_late` is asked at each tick of a call, with its seconds so far. No thread is started while
    `is_safe` says that a call runs no query and no project's code.
    """
    for item in items:
        if not is_safe(item):
            items = chain([item], items)
            break
        collect(item, _result(call, item))
    else:
        return
    while True:
        worker = Worker(feed, items, call, collect)
        try:
            worker.start()
            if not (seconds := worker.wait(is_late)):
                break
        finally:
            worker.take_back_connections()
        collect(worker.item, TooSlow(f"It had not returned after {seconds:.2g} s."))
    if worker.error:
        raise worker.error


def _stops_batch(error: Exception) -> bool:
    return sql.lost_race(error) or backend.transactions.is_denial(error)


def _result(call: Callable[[T], U], item: T) -> U | Exception:
    try:
        return call(item)
    except Exception as error:
        return error


class Worker(threading.Thread, Generic[T, U]):
    item: T

    def __init__(
        self,
        feed: Feed,
        items: Iterator[T],
        call: Callable[[T], U],
        collect: Callable[[T, U | BaseException], None],
    ) -> None:
        super().__init__(name="describing", daemon=True)
        self.feed, self.items, self.call, self.collect = feed, items, call, collect
        self.shared = [
            SharedConnection(it) for it in connections.all(initialized_only=True) if it.connection
        ]
        # Held by the worker except during a call, which is the only time that it can be abandoned.
        self.between_calls = threading.Lock()
        self.calls, self.is_done, self.is_abandoned = 0, False, False
        self.error: BaseException | None = None
        self.timer: threading.Timer | None = None

    def run(self) -> None:
        for it in self.shared:
            connections[it.database.alias] = it.lent
        try:
            with describing(self.feed), self.between_calls:
                try:
                    self._call_all()
                finally:
                    self.is_done = not self.is_abandoned
        except BaseException as error:
            self.error = error
        finally:
            abandoned.discard(self)
            if self.timer:
                self.timer.cancel()
            owned = [it.database.connection for it in self.shared]
            for database in connections.all(initialized_only=True):
                if database.connection and database.connection not in owned:
                    database.close()

    def _call_all(self) -> None:
        for self.item in self.items:  # noqa: B020
            if self.is_abandoned:
                return
            self.calls += 1
            self.between_calls.release()
            try:
                result: U | BaseException = self.call(self.item)
            except BaseException as error:
                result = error
            self.between_calls.acquire()
            if self.is_abandoned:
                return
            has_raised = isinstance(result, BaseException)
            for it in self.shared:
                it.recover(has_raised=has_raised)
            if has_raised and isinstance(result, Exception) and _stops_batch(result):
                raise result
            self.collect(self.item, result)

    def wait(self, is_late: Callable[[T, float], bool]) -> float:
        """Zero when the items are done, or the seconds after which a call was abandoned."""
        # Ticks are counted, not time, so a process that was frozen blames no function for it.
        calls, ticks = 0, 0
        while True:
            self.join(TICK_SECONDS)
            if not self.is_alive():
                return 0
            calls, ticks = self.calls, (ticks if self.calls == calls else 0) + 1
            if calls and ticks > 1:
                with self.between_calls:
                    is_running = self.calls == calls and not self.is_done
                    if is_running and is_late(self.item, ticks * TICK_SECONDS):
                        self.is_abandoned = True
                        abandoned.add(self)
                        return ticks * TICK_SECONDS

    def take_back_connections(self) -> None:
        with self.between_calls:
            self.is_abandoned = not self.is_done
        try:
            if self.is_abandoned:
                self.timer = threading.Timer(STOP_SECONDS, self._stop_call)
                self.timer.daemon = True
                self.timer.start()
                for it in self.shared:
                    it.revoke()
        finally:
            for it in self.shared:
                it.end()

    def _stop_call(self) -> None:
        """Ends an endless loop. A call that waits outside Python ends when that wait does."""
        if self.is_alive() and self.ident:
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit))
