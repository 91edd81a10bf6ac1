"""Threads with a bounded queue and a deadline. All but the work itself runs on the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from django.conf import settings
from django.urls import set_script_prefix

from changes.errors import RetryLater
from changes.views.holding import Gone

T = TypeVar("T")

MOST_QUEUED = 1000
QUEUE_SECONDS = 4
ANSWER_SECONDS = 9


class Busy(RetryLater):
    def __init__(self, message: str = "The server is busy, and did nothing. Try again shortly."):
        super().__init__(message, seconds=2)


class Pool:
    def __init__(self, name: str, size: int, seconds: float = ANSWER_SECONDS) -> None:
        prefix = settings.FORCE_SCRIPT_NAME or "/"
        self.threads = ThreadPoolExecutor(size, name, set_script_prefix, (prefix,))
        self.free, self.seconds = size, seconds
        # In the order of their arrival.
        self.queue: dict[asyncio.Future[None], None] = {}
        self.refused_at = -float("inf")

    @property
    def is_overloaded(self) -> bool:
        return bool(self.queue) and time.monotonic() - self.refused_at < 1

    async def run(self, work: Callable[[], T], gone: Gone) -> T:
        """Raises Busy, or ConnectionAbortedError if the client left before its turn."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.seconds
        if self.free:
            self.free -= 1
        else:
            await self._wait_for_turn(gone)
        running = loop.run_in_executor(self.threads, work)
        # The thread is not free when its request is given up, but only when it returns.
        running.add_done_callback(self._pass_on)
        await asyncio.wait([running], timeout=deadline - loop.time())
        if not running.done():
            self.refused_at = time.monotonic()
            raise Busy("The database is slow to answer. A write may yet be stored.")
        return running.result()

    async def _wait_for_turn(self, gone: Gone) -> None:
        turn, left = asyncio.get_running_loop().create_future(), gone()
        if len(self.queue) < MOST_QUEUED:
            self.queue[turn] = None
            patience = min(QUEUE_SECONDS, self.seconds)
            try:
                await asyncio.wait([turn, left], timeout=patience, return_when="FIRST_COMPLETED")
            except asyncio.CancelledError:
                if turn.done():
                    self._pass_on()
                raise
            finally:
                self.queue.pop(turn, None)
        if left.done():
            if turn.done():
                self._pass_on()
            raise ConnectionAbortedError
        if not turn.done():
            self.refused_at = time.monotonic()
            raise Busy

    def _pass_on(self, *finished: Any) -> None:
        if turn := next(iter(self.queue), None):
            del self.queue[turn]
            turn.set_result(None)
        else:
            self.free += 1
