"""Keeps long polls and streams open on the event loop, with no thread or database connection.

Every page comes from the view again, so permissions are checked for each.
"""

import asyncio
import math
import random
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from changes.utils.futures import pause
from changes.views import frames
from changes.views.watcher import NextRead, Watcher

# A quiet stream must get a comment every 15 s. One second is left for the read before it.
HEARTBEAT_SECONDS = 14
TICK_SECONDS = 0.1

# Gives a future that is done once the client has hung up.
OnDisconnect = Callable[[], asyncio.Future[Any]]


@dataclass(slots=True)
class Answer:
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    next_read: NextRead | None = None

    @property
    def is_stream(self) -> bool:
        return self.seconds == math.inf

    @property
    def seconds(self) -> float:
        return self.next_read.seconds if self.next_read else 0


# Runs the view again. Returns None if the client has left or the server is stopping by then.
Read = Callable[[NextRead], Awaitable[Answer | None]]


class OpenRequests:
    def __init__(self, together: int = 1) -> None:
        """About `together` quiet streams of a scope get heartbeats at once, from one read."""
        self.watcher, self.together = Watcher(), together
        self.is_stopping = False

    def release_on_signals(self) -> None:
        """End all waits on SIGINT or SIGTERM. ASGI reports a shutdown only after requests end."""
        loop = asyncio.get_running_loop()

        def release() -> None:
            self.is_stopping = True
            self.watcher.wake_all()

        def chain(first: Callable[..., Any]) -> Callable[..., None]:
            def handler(*args: Any) -> None:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(release)
                first(*args)

            return handler

        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(first := signal.getsignal(number)):
                signal.signal(number, chain(first))

    async def wait(self, answer: Answer, read: Read, disconnected: OnDisconnect) -> Answer:
        """The first answer with news, or the last before the time is up."""
        deadline = time.monotonic() + answer.seconds
        while answer.next_read and (left := deadline - time.monotonic()) > 0:
            if not (following := await self._next(answer.next_read, left, read, disconnected)):
                break
            answer = following
        return answer

    async def stream(
        self,
        answer: Answer | None,
        read: Read,
        disconnected: OnDisconnect,
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        next_read: NextRead | None = None
        timeout, phase = 0.0, self._phase(answer.next_read) if answer and answer.next_read else 0
        while answer:
            if answer.status >= 500:
                # Stay open: a browser that reconnected now would get the 5xx and give up for good.
                await send(frames.COMMENT.encode())
                await asyncio.sleep(random.uniform(1, 3))
                timeout = 0
            elif answer.next_read:
                is_same = next_read and next_read.next_cursor == answer.next_read.next_cursor
                await send(frames.COMMENT.encode() if is_same else answer.body)
                next_read = answer.next_read
                timeout = HEARTBEAT_SECONDS - (time.monotonic() - phase) % HEARTBEAT_SECONDS
            else:
                await send(frames.resync(answer.body) if answer.status == 410 else b"")
                return
            # Free the page, since a stream may stay quiet for days.
            answer.body = b""
            answer = await self._next(next_read, timeout, read, disconnected) if next_read else None

    def _phase(self, next_read: NextRead) -> float:
        group = random.randrange(1 + self.watcher.count(next_read) // self.together)
        return hash((next_read.scope_key, group)) % 1000 / 1000 * HEARTBEAT_SECONDS

    async def _next(
        self, next_read: NextRead, seconds: float, read: Read, disconnected: OnDisconnect
    ) -> Answer | None:
        if seconds and not (next_read.has_more or self.is_stopping):
            # Round the end up to a tick, so that waits end together and share a read.
            seconds += -(time.monotonic() + seconds) % TICK_SECONDS
            with self.watcher.watch(next_read) as woken:
                await pause(woken, seconds, disconnected())
        return None if disconnected().done() or self.is_stopping else await read(next_read)
