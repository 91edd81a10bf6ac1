"""Background threads that use the database."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, Error, connection, connections

from changes.backends import backend
from changes.client.connections import Lane

T = TypeVar("T")
Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]

# The thread closes its connections after being idle for this long.
IDLE_SECONDS = 60


@contextmanager
def in_background() -> Iterator[None]:
    """Put a thread's whole work inside this, and each of its jobs inside `as_job`."""
    with backend.connections.pooled():
        try:
            yield
        finally:
            backend.connections.release()
            connections.close_all()


@contextmanager
def as_job(lane: Lane = Lane.USUAL) -> Iterator[None]:
    """Afterwards, connections to other databases are treated as after a request."""
    try:
        with backend.connections.borrowing(lane):
            yield
    except Error:
        connection.close()
        raise
    finally:
        for other in connections.all(initialized_only=True):
            if other.alias != DEFAULT_DB_ALIAS:
                other.close_if_unusable_or_obsolete()


class DatabaseThread(threading.Thread):
    """Runs jobs in order. Unlike a pool's thread it is a daemon, so a hung job allows exit."""

    def __init__(self, name: str, lane: Lane = Lane.USUAL) -> None:
        super().__init__(name=name, daemon=True)
        self.lane = lane
        self.jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.start()

    async def call(self, function: Callable[..., T], /, *args: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *args))

    def submit(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        future: Future[T] = Future()
        self.jobs.put((future, function, args))
        return future

    def end(self) -> None:
        """Make the thread exit once its submitted jobs have run."""
        self.jobs.put(None)

    def abandon(self) -> None:
        """`end`, for a job that may never return. It loses its connection at once."""
        self.end()
        backend.connections.revoke(self)

    def run(self) -> None:
        with in_background():
            while job := self._next_job():
                future, function, args = job
                if future.set_running_or_notify_cancel():
                    try:
                        with as_job(self.lane):
                            result = function(*args)
                    except Exception as error:
                        future.set_exception(error)
                    else:
                        future.set_result(result)

    def _next_job(self) -> Job | None:
        try:
            return self.jobs.get(timeout=IDLE_SECONDS)
        except Empty:
            connections.close_all()
            return self.jobs.get()
