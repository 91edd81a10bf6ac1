"""Seats long polls and streams, and runs the view again for them."""

import io
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest

from changes.errors import RetryLater
from changes.views import holding
from changes.views.holding import Answer, Holder
from changes.views.waiting import MAX_WAIT, Hold
from feedsite.ops import metrics
from feedsite.ops.server.clients import Client
from feedsite.ops.server.pools import Busy
from feedsite.ops.server.threads import Threads, refuse
from feedsite.web import proxies
from feedsite.web.errors import REQUEST_ID

RETRY_SECONDS = 10


class Waiters:
    def __init__(self, threads: Threads, most: int) -> None:
        self.threads, self.most = threads, most
        self.holder = Holder(most_reads=2)
        # When each of an address's waits ends at the latest.
        self.deadlines: dict[str, list[float]] = {}
        self.total = 0
        self.failed_at = -float("inf")

    async def wait(self, request: ASGIRequest, answer: Answer, client: Client) -> Answer:
        with self.seat(request, answer.seconds):
            return await self.holder.wait(answer, partial(self.read, request, client), client.gone)

    async def stream(self, request: ASGIRequest, first: Answer, client: Client) -> None:
        with self.seat(request, first.seconds):
            read = partial(self.read, request, client)
            await client.send(holding.stream_start(first))
            # With no room for a page the stream ends, and its client reconnects.
            with suppress(TimeoutError, Busy):
                await self.holder.stream(first, read, client.gone, client.send_page)
            await client.end()

    async def read(self, first: ASGIRequest, client: Client, hold: Hold, woken_at: float) -> Answer:
        request = ASGIRequest(holding.reading_on(dict(first.scope), hold), io.BytesIO())
        request.META[REQUEST_ID] = first.META[REQUEST_ID]
        # Otherwise each would wait its turn to find the database down.
        if self.failed_at > woken_at:
            return refuse(request, Busy("The database is unavailable. Try again shortly."))
        try:
            answer = await self.threads.answer(request, client.gone)
        except Busy as busy:
            answer = refuse(request, busy)
        if answer.status == 503:
            self.failed_at = time.monotonic()
        return answer

    @contextmanager
    def seat(self, request: ASGIRequest, seconds: float) -> Iterator[None]:
        address, deadline = proxies.bucket(request.META), time.monotonic() + seconds
        taken = self.deadlines.get(address, [])
        if settings.RATE_LIMITS_ON and len(taken) >= settings.WAITERS_PER_ADDRESS:
            message = f"This address has {len(taken)} requests waiting already."
            soonest = max(1, math.ceil(min(min(taken) - time.monotonic(), MAX_WAIT)))
            raise RetryLater(message, code="rate_limited", status=429, seconds=soonest)
        if self.total >= self.most:
            message = "The server cannot hold more waiting requests. Poll for now."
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
