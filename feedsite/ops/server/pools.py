"""Threads with a bounded queue and a deadline. All but the work itself runs on the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

from django.conf import settings
from django.urls import set_script_prefix

from changes.errors import RetryLater
from changes.utils.futures import pause, wake
from changes.views.open_requests import OnDisconnect

T = TypeVar("T")

MOST_QUEUED = 1000
# Watching for a hang-up costs as much as a short wait, so it begins only after this.
UNWATCHED_SECONDS = 0.05
QUEUE_SECONDS = 4
ANSWER_SECONDS = 9


class Busy(RetryLater):
    def __init__(self, message: str = "The server is busy, and did nothing. Try again shortly."):
        super().__init__(message, seconds=2)


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        # A list, since pop is atomic: a thread takes the work or the loop drops it, never both.
        self.untaken = [work]
        self.outcome: list[T | Exception] = []
        self.woken: asyncio.Future[None] | None = None

    def take(self) -> Callable[[], T] | None:
        with suppress(IndexError):
            return self.untaken.pop()
        return None

    async def ends_within(self, seconds: float, disconnected: OnDisconnect | None = None) -> bool:
        if not self.outcome:
            self.woken = asyncio.get_running_loop().create_future()
            await pause(self.woken, seconds, disconnected() if disconnected else None)
        return bool(self.outcome)


class Pool:
    def __init__(self, name: str, size: int, seconds: float = ANSWER_SECONDS) -> None:
        prefix = settings.FORCE_SCRIPT_NAME or "/"
        self.threads = ThreadPoolExecutor(size, name, set_script_prefix, (prefix,))
        self.seconds = seconds
        # Below zero while threads are free. A job that has begun counts until it ends.
        self.queued = -size
        self.refused_at = -float("inf")

    @property
    def is_overloaded(self) -> bool:
        return self.queued > 0 and time.monotonic() - self.refused_at < 1

    async def run(
        self, work: Callable[[], T], disconnected: OnDisconnect | None, since: float = 0
    ) -> T:
        """Raises Busy, or ConnectionAbortedError if the client left before its turn.

        Its time limits run from `since`, by the monotonic clock, or from now.
        """
        if self.queued >= MOST_QUEUED:
            raise self._refusal(Busy())
        job, since = Job(work), since or time.monotonic()
        self.queued += 1
        self.threads.submit(self._do, job, asyncio.get_running_loop())
        if not await job.ends_within(UNWATCHED_SECONDS):
            timeout = since + min(QUEUE_SECONDS, self.seconds) - time.monotonic()
            if job.untaken and not await job.ends_within(timeout, disconnected) and job.take():
                self.queued -= 1
                if disconnected and disconnected().done():
                    raise ConnectionAbortedError
                raise self._refusal(Busy())
            if not await job.ends_within(since + self.seconds - time.monotonic()):
                slow = Busy("The database is slow to answer. A write may yet be stored.")
                raise self._refusal(slow)
        if isinstance(outcome := job.outcome.pop(), Exception):
            raise outcome
        return outcome

    def _refusal(self, busy: Busy) -> Busy:
        self.refused_at = time.monotonic()
        return busy

    def _do(self, job: Job[T], loop: asyncio.AbstractEventLoop) -> None:
        if not (work := job.take()):
            return
        try:
            job.outcome.append(work())
        except Exception as error:
            job.outcome.append(error)
        loop.call_soon_threadsafe(self._finish, job)

    def _finish(self, job: Job[T]) -> None:
        self.queued -= 1
        if job.woken:
            wake([job.woken])
