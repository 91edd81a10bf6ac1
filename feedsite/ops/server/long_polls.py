"""Holds empty pages until there is news. A waiter has no thread and no database connection."""

import asyncio
import io
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest

from changes.errors import RetryLater
from changes.views.waiting import HOLD, Hold, Watcher
from feedsite.ops import metrics
from feedsite.ops.server.pools import Busy, Gone
from feedsite.ops.server.threads import Answer, Threads, refuse
from feedsite.web import proxies
from feedsite.web.errors import REQUEST_ID
from feedsite.web.throttling import COUNTED

RETRY_SECONDS = 10


class LongPolls:
    def __init__(self, threads: Threads, most: int) -> None:
        self.threads, self.most = threads, most
        self.watcher = Watcher()
        # When each of an address's waits ends at the latest.
        self.deadlines: dict[str, list[float]] = {}
        self.total = 0
        self.stopping = False
        # Thousands woken together must not queue ahead of ordinary requests.
        self.rereads = asyncio.Semaphore(2)
        self.failed_at = -float("inf")

    def release_all(self) -> None:
        self.stopping = True
        self.watcher.wake_all()

    async def hold(self, request: ASGIRequest, answer: Answer, gone: Gone) -> Answer:
        hold: Hold | None = request.META[HOLD]
        deadline = time.monotonic() + request.META[HOLD].seconds
        with self.seat(proxies.bucket(request.META), deadline):
            while hold and not self.stopping and (left := deadline - time.monotonic()) > 0:
                with self.watcher.watch(hold) as woken:
                    await asyncio.wait((woken, gone()), timeout=left, return_when="FIRST_COMPLETED")
                woken_at = time.monotonic()
                async with self.rereads:
                    if gone().done() or self.stopping:
                        break
                    # Otherwise each would wait its turn to find the database down.
                    if self.failed_at > woken_at:
                        raise Busy("The database is unavailable. Try again shortly.")
                    answer, hold = await self.read_again(request, hold, gone)
        return answer

    async def read_again(
        self, first: ASGIRequest, hold: Hold, gone: Gone
    ) -> tuple[Answer, Hold | None]:
        request = reread(first, hold)
        try:
            answer = await self.threads.answer(request, gone)
        except Busy as busy:
            answer = refuse(request, busy)
        if answer.status == 503:
            self.failed_at = time.monotonic()
        return answer, request.META[HOLD]

    @contextmanager
    def seat(self, address: str, deadline: float) -> Iterator[None]:
        taken = self.deadlines.get(address, [])
        if settings.RATE_LIMITS_ON and len(taken) >= settings.WAITERS_PER_ADDRESS:
            message = f"This address has {len(taken)} requests waiting already."
            seconds = max(1, math.ceil(min(taken) - time.monotonic()))
            raise RetryLater(message, code="rate_limited", status=429, seconds=seconds)
        if self.total >= self.most:
            message = "The server cannot hold more waiting requests. Poll without wait for now."
            raise RetryLater(message, code="unavailable", status=503, seconds=RETRY_SECONDS)
        self.deadlines.setdefault(address, taken).append(deadline)
        self.total += 1
        metrics.count_waiters(self.total)
        try:
            yield
        finally:
            self.total -= 1
            metrics.count_waiters(self.total)
            taken.remove(deadline)
            if not taken:
                del self.deadlines[address]


def reread(first: ASGIRequest, hold: Hold) -> ASGIRequest:
    """The same request, from the held page's cursor. Asking for `now` again would skip the news."""
    request = ASGIRequest({**first.scope, "query_string": hold.query_string}, io.BytesIO())
    request.META.update({HOLD: None, COUNTED: True, REQUEST_ID: first.META[REQUEST_ID]})
    request.META.pop("HTTP_TRANSFER_ENCODING", None)
    return request
