"""Serves feed readers on the event loop. They share reads, but not ids, log lines or limits."""

import io
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from changes.errors import Refusal
from changes.utils.ids import new_id
from changes.views import protocol
from changes.views.open_requests import Answer, OpenRequests
from changes.views.protocol import Scope
from changes.views.watcher import NextRead
from feedsite.ops.server.clients import DISCONNECTED, Client
from feedsite.ops.server.pools import Busy
from feedsite.ops.server.routes import Route
from feedsite.ops.server.sharing import ID_HEADER, OwnRequest, ReadKey, SharedAnswer, SharedReads
from feedsite.ops.server.threads import Threads, refuse, request_of
from feedsite.ops.server.waiter_limits import WaiterLimits
from feedsite.web import proxies, request_log
from feedsite.web.errors import REQUEST_ID

# A larger group of quiet streams would hold up everyone else at each heartbeat.
HEARTBEAT_TOGETHER = 200


class FeedRequest:
    __slots__ = ("address", "bucket", "client", "id", "key", "route")

    def __init__(self, scope: Scope, client: Client, route: Route) -> None:
        self.route, self.client, self.id = route, client, new_id("req")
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
        own = None if route.shared_handler else OwnRequest(scope.copy())
        self.key = ReadKey(scope["path"], scope["query_string"], last_event_id, own=own)
        # The server keeps it until the request ends, which for thousands of waiters adds up.
        scope.clear()


class Readers:
    def __init__(self, threads: Threads, most_waiters: int) -> None:
        self.open_requests = OpenRequests(HEARTBEAT_TOGETHER)
        self.waiter_limits, self.log = WaiterLimits(most_waiters), request_log.Batch()
        self.shared = SharedReads(threads, self.open_requests)

    def takes(self, scope: Scope) -> bool:
        return scope["path"] in self.shared.routes and scope["method"] == "GET"

    async def serve(self, scope: Scope, client: Client) -> Answer | None:
        """None once a stream has ended."""
        request = FeedRequest(scope, client, self.shared.routes[scope["path"]])
        answer = await self.read(request, request.key) or DISCONNECTED
        if not answer.next_read:
            return answer
        try:
            with self.waiter_limits.admit(request.bucket, request.id, answer.seconds):
                read = partial(self.reread, request)
                if not answer.is_stream:
                    return await self.open_requests.wait(answer, read, client.disconnected)
                await client.send(protocol.stream_start(answer))
                # With no room for a page the stream ends, and its client reconnects.
                with suppress(TimeoutError, Busy):
                    await self.open_requests.stream(
                        answer, read, client.disconnected, client.send_page
                    )
                await client.end()
                return None
        except Refusal as refusal:
            return self.refuse(request, refusal)

    def reread(self, request: FeedRequest, next_read: NextRead) -> Awaitable[Answer | None]:
        """From the held page's cursor. Asking for `now` again would skip the news."""
        first, query = request.key, next_read.query_string.encode()
        return self.read(request, ReadKey(first.path, query, None, True, first.own))

    async def read(self, request: FeedRequest, key: ReadKey) -> Answer | None:
        began = time.perf_counter()
        shared = await self.shared.join(
            key, request.id, request.bucket, request.client.disconnected
        )
        if not isinstance(shared, SharedAnswer):
            return self.refuse(request, shared) if shared else None
        status, headers, body, next_read, read_id = shared
        if status != 200:
            body = body.replace(read_id.encode(), request.id.encode())
        answer = Answer(status, [*headers, (ID_HEADER, request.id.encode())], body, next_read)
        if next_read and key.is_reread:
            return answer
        try:
            if not next_read:
                request.client.reserve_memory_for(answer)
        except Busy as busy:
            return self.refuse(request, busy)
        outcome, took = request_log.WAITING if next_read else status, time.perf_counter() - began
        request_log.record(
            *(request.id, request.address, "GET", key.path, request.route.match, outcome, took),
            cause_id=read_id if status >= 500 and read_id != request.id else None,
            write=self.log.add,
        )
        return answer

    def refuse(self, request: FeedRequest, error: Exception) -> Answer:
        bare, _ = request_of({"method": "GET", "path": request.key.path}, io.BytesIO())
        bare.META |= {REQUEST_ID: request.id, "REMOTE_ADDR": request.address}
        bare.resolver_match = request.route.match
        return refuse(bare, error)
