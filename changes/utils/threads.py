"""A thread for code that uses the database, with connections of its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from django.db import Error, connection, connections

T = TypeVar("T")
Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]

# The thread closes its connections after being idle for this long.
IDLE_SECONDS = 60


class DatabaseThread(threading.Thread):
    """Runs jobs in order. Unlike a pool's thread it is a daemon, so a hung job allows exit."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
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

    def run(self) -> None:
        while job := self._next_job():
            future, function, args = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except Exception as error:
                    if isinstance(error, Error):
                        connection.close()
                    future.set_exception(error)
        connections.close_all()

    def _next_job(self) -> Job | None:
        try:
            return self.jobs.get(timeout=IDLE_SECONDS)
        except Empty:
            connections.close_all()
            return self.jobs.get()
