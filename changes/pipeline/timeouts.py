"""Runs a project's functions so that one which fails or hangs spoils only its own call.

They run on another thread, in the caller's transaction, while the caller watches the time.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

from django.db import connections

from changes.pipeline.answers import project_defaults
from changes.utils import sql
from changes.utils.shared_connection import SharedConnection

T = TypeVar("T")
U = TypeVar("U")

# For one write: while others wait for it, and while nobody does.
SECONDS, LONG_SECONDS = 2.0, 20.0
# A call that was left behind may still load what later calls need. After this long it is stopped.
STOP_SECONDS = 60.0
TICK_SECONDS = 0.1


class TooSlow(Exception):
    """The function did not return in time."""


def call_each(
    items: Iterator[T],
    call: Callable[[T], U],
    collect: Callable[[T, U | BaseException], None],
    seconds: float,
    is_safe: Callable[[T], bool] = lambda item: False,
) -> None:
    """Give `collect` each item with its result, what it raised, or `TooSlow`.

    `call` may outlive this, so it must change nothing. Raises if the transaction is lost, or a
    query timed out on a lock: neither is the fault of one item.

    No thread is started while `is_safe` says that a call runs no query and no project's code.
    """
    for item in items:
        if not is_safe(item):
            items = chain([item], items)
            break
        collect(item, _result(call, item))
    else:
        return
    while True:
        worker = Worker(items, call, collect)
        try:
            worker.start()
            if worker.wait(seconds):
                break
        finally:
            worker.take_back_connections()
        collect(worker.item, TooSlow(f"It took over {seconds:g} s."))
    if worker.error:
        raise worker.error


def _result(call: Callable[[T], U], item: T) -> U | Exception:
    try:
        return call(item)
    except Exception as error:
        return error


class Worker(threading.Thread, Generic[T, U]):
    item: T

    def __init__(
        self,
        items: Iterator[T],
        call: Callable[[T], U],
        collect: Callable[[T, U | BaseException], None],
    ) -> None:
        super().__init__(name="describing", daemon=True)
        self.items, self.call, self.collect = items, call, collect
        self.loans = [
            SharedConnection(it) for it in connections.all(initialized_only=True) if it.connection
        ]
        # Held by the worker except during a call, which is the only time that it can be left.
        self.between_calls = threading.Lock()
        self.calls, self.is_done, self.is_left = 0, False, False
        self.error: BaseException | None = None

    def run(self) -> None:
        for loan in self.loans:
            connections[loan.database.alias] = loan.lent
        try:
            with project_defaults(), self.between_calls:
                try:
                    self._call_all()
                finally:
                    self.is_done = not self.is_left
        except BaseException as error:
            self.error = error
        finally:
            owned = [loan.database.connection for loan in self.loans]
            for database in connections.all(initialized_only=True):
                if database.connection and database.connection not in owned:
                    database.close()

    def _call_all(self) -> None:
        for self.item in self.items:  # noqa: B020
            if self.is_left:
                return
            self.calls += 1
            self.between_calls.release()
            try:
                result: U | BaseException = _result(self.call, self.item)
            except BaseException as error:
                result = error
            self.between_calls.acquire()
            if self.is_left:
                return
            has_raised = isinstance(result, BaseException)
            for loan in self.loans:
                loan.recover(has_raised=has_raised)
            if isinstance(result, Exception) and sql.lost_race(result):
                raise result
            self.collect(self.item, result)

    def wait(self, seconds: float) -> bool:
        """True when the items are done, and False when one call has taken too long."""
        # Ticks are counted, not time, so a process that was frozen blames no function for it.
        calls, ticks = 0, 0
        while True:
            self.join(TICK_SECONDS)
            if not self.is_alive():
                return True
            calls, ticks = self.calls, (ticks if self.calls == calls else 0) + 1
            if calls and ticks * TICK_SECONDS > seconds:
                with self.between_calls:
                    if self.calls == calls and not self.is_done:
                        self.is_left = True
                        return False

    def take_back_connections(self) -> None:
        with self.between_calls:
            self.is_left = not self.is_done
        try:
            if self.is_left:
                (timer := threading.Timer(STOP_SECONDS, self._stop_call)).daemon = True
                timer.start()
                for loan in self.loans:
                    loan.revoke()
        finally:
            for loan in self.loans:
                loan.end()

    def _stop_call(self) -> None:
        """Ends an endless loop. A call that waits outside Python ends when that wait does."""
        if self.is_alive() and self.ident:
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit))
