"""Serves a feed's readers from the event loop: what is each one's own, around a shared read."""

import asyncio
import io
import math
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from django.conf import settings

from changes.errors import Refusal, RetryLater
from changes.utils.ids import new_id
from changes.views import holding
from changes.views.holding import Answer, Holder, Scope
from changes.views.waiting import MAX_WAIT, Hold
from feedsite.ops import metrics
from feedsite.ops.server.clients import Client
from feedsite.ops.server.pools import Busy
from feedsite.ops.server.sharing import Question, SharedReads
from feedsite.ops.server.threads import Threads, refuse, request_of
from feedsite.web import proxies, request_log
from feedsite.web.errors import REQUEST_ID

RETRY_SECONDS = 10


class Visit:
    __slots__ = ("address", "bucket", "client", "id", "question", "scope")

    def __init__(self, scope: Scope, client: Client) -> None:
        self.scope, self.client, self.id = scope, client, new_id("req")
        hops, proto, last_event_id = [], [], None
        for name, value in scope["headers"]:
            if name == b"x-forwarded-for":
                hops.append(value.decode("latin-1"))
            elif name == b"x-forwarded-proto":
                proto.append(value.decode("latin-1"))
            elif name == b"last-event-id":
                last_event_id = value
        self.address, _ = proxies.client_of(scope["client"][0], ",".join(hops), ",".join(proto))
        self.bucket = proxies.bucket(self.address)
        self.question = Question(scope["path"], scope["query_string"], last_event_id)

    def refuse(self, refusal: Refusal) -> Answer:
        request, _ = request_of(self.scope, io.BytesIO())
        request.META[REQUEST_ID] = self.id
        return refuse(request, refusal)


class Readers:
    def __init__(self, threads: Threads, most_waiters: int) -> None:
        self.holder, self.most = Holder(most_reads=2), most_waiters
        self.shared = SharedReads(threads, self.holder)
        # When each of an address's waits ends at the latest.
        self.deadlines: dict[str, dict[Visit, float]] = {}
        self.routes = {
            it: it.removeprefix(f"{settings.FORCE_SCRIPT_NAME or ''}/") for it in self.shared.feeds
        }
        self.total = 0
        self.lines: list[str] = []

    def takes(self, scope: Scope) -> bool:
        return (
            scope["path"] in self.shared.feeds
            and scope["method"] == "GET"
            and not any(
                name == b"transfer-encoding" or (name == b"content-length" and value != b"0")
                for name, value in scope["headers"]
            )
        )

    async def serve(self, scope: Scope, client: Client) -> Answer | None:
        """None once a stream has ended."""
        visit = Visit(scope, client)
        if not (answer := await self.read(visit, visit.question)):
            return Answer(400, [], b"")
        try:
            if answer.hold:
                with self.seat(visit, answer.seconds):
                    read = partial(self.read_on, visit)
                    if answer.is_stream:
                        await self.stream(answer, read, client)
                        return None
                    answer = await self.holder.wait(answer, read, client.gone)
            client.make_room_for(answer)
        except Refusal as refusal:
            return visit.refuse(refusal)
        return answer

    async def stream(self, first: Answer, read: holding.Read, client: Client) -> None:
        await client.send(holding.stream_start(first))
        # With no room for a page the stream ends, and its client reconnects.
        with suppress(TimeoutError, Busy):
            await self.holder.stream(first, read, client.gone, client.send_page)
        await client.end()

    def read_on(self, visit: Visit, hold: Hold) -> Awaitable[Answer | None]:
        """From the held page's cursor. Asking for `now` again would skip the news."""
        return self.read(
            visit, Question(visit.question.path, hold.query_string.encode(), None, True)
        )

    async def read(self, visit: Visit, question: Question) -> Answer | None:
        began = time.perf_counter()
        shared = await self.shared.ask(question, visit.bucket, visit.client.gone)
        if not isinstance(shared, Answer):
            return visit.refuse(shared) if shared else None
        # The read's own id is its last header. Errors name it, and so does the log of a failure.
        *headers, (name, shared_id) = shared.headers
        headers.append((name, visit.id.encode()))
        body, cause = shared.body, ""
        if shared.status != 200:
            body, cause = body.replace(shared_id, visit.id.encode()), f" as {shared_id.decode()}"
        if not (shared.hold and question.is_reread):
            outcome = request_log.WAITING if shared.hold else shared.status
            self.log(visit, outcome, time.perf_counter() - began, cause * (shared.status >= 500))
        return Answer(shared.status, headers, body, shared.hold)

    def log(self, visit: Visit, outcome: int | str, took: float, cause: str) -> None:
        if not self.lines:
            asyncio.get_running_loop().call_soon(self.flush_log)
        path = visit.question.path
        self.lines.append(
            request_log.line(visit.id, visit.address, "GET", path, outcome, took) + cause
        )
        metrics.count_request(self.routes[path], outcome, took)

    def flush_log(self) -> None:
        lines, self.lines = self.lines, []
        request_log.write(*lines)

    @contextmanager
    def seat(self, visit: Visit, seconds: float) -> Iterator[None]:
        taken = self.deadlines.get(visit.bucket, {})
        if settings.RATE_LIMITS_ON and len(taken) >= settings.WAITERS_PER_ADDRESS:
            message = f"This address has {len(taken)} requests waiting already."
            soonest = max(1, math.ceil(min(min(taken.values()) - time.monotonic(), MAX_WAIT)))
            raise RetryLater(message, code="rate_limited", status=429, seconds=soonest)
        if self.total >= self.most:
            message = "The server cannot hold more waiting requests. Poll for now."
            raise RetryLater(message, code="unavailable", status=503, seconds=RETRY_SECONDS)
        self.deadlines.setdefault(visit.bucket, taken)[visit] = time.monotonic() + seconds
        self.total += 1
        metrics.count_waiters(self.total)
        try:
            yield
        finally:
            self.total -= 1
            metrics.count_waiters(self.total)
            del taken[visit]
            if not taken:
                del self.deadlines[visit.bucket]
