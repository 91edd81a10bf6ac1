"""Threads for code that uses the database, which the runner's event loop must not wait for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from django.db import Error, connection, connections

from changes.feeds import Feed
from changes.log import reading
from changes.log.reading import Page

T = TypeVar("T")
Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]

# It keeps its connections for so long after its last job.
IDLE_SECONDS = 60

# How long a scan waits for a feed's batch to be numbered.
NUMBERING_SECONDS = 0.05


class DatabaseThread(threading.Thread):
    """A daemon, unlike a ThreadPoolExecutor's, so that a call that hangs lets the process exit."""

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
        """It ends after the job that it is running."""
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


class Numbering:
    """Numbers each feed on a thread of its own, so that a slow feed delays no other."""

    def __init__(self) -> None:
        self.threads: dict[str, DatabaseThread] = {}
        self.batches: dict[str, Future[Page]] = {}

    def catch_up(self, feed: Feed) -> Page:
        """Like `reading.catch_up`, but it leaves a slow batch running."""
        page, last = reading.peek(feed), self.batches.get(feed.name)
        if not (page.backlog or page.needs_attention) or (last and not last.done()):
            return page
        if feed.name not in self.threads:
            self.threads[feed.name] = DatabaseThread(f"numbering {feed.name}")
        batch = self.threads[feed.name].submit(reading.catch_up, feed, page)
        self.batches[feed.name] = batch
        return batch.result() if wait([batch], NUMBERING_SECONDS).done else page
