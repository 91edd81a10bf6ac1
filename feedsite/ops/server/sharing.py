"""Readers who ask a public feed the same thing share one run of its view.

They share the next read to start, never one that is under way, and nothing is kept after it. So
each answer is as fresh as a read of its own: it holds the reader's writes, and no older epoch.
A reader who may not share takes the same way, in a group of one.
"""

import asyncio
import io
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import NamedTuple

from changes.utils.futures import pause, wake
from changes.views import protocol
from changes.views.open_requests import OnDisconnect, OpenRequests
from changes.views.protocol import Scope
from changes.views.watcher import READ_CONTEXT, NextRead, ReadContext
from feedsite.ops.server.pools import Busy
from feedsite.ops.server.routes import feed_routes
from feedsite.ops.server.threads import Threads, request_of, respond
from feedsite.web import throttling
from feedsite.web.errors import REQUEST_ID

# While the same read is under way, the next waits up to this long and gathers readers.
GATHER_SECONDS = 0.05
MOST_REREADS = 2
ID_HEADER = b"X-Request-ID"


@dataclass(slots=True, eq=False)
class OwnRequest:
    """The request of a reader who may not share reads. It equals no other."""

    scope: Scope


class ReadKey(NamedTuple):
    """All that the view gets of a request, so nothing else can change its answer."""

    path: str
    query: bytes
    last_event_id: bytes | None = None
    is_reread: bool = False
    own: OwnRequest | None = None


class SharedAnswer(NamedTuple):
    """An answer without the header that names its request."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    next_read: NextRead | None
    # Its first reader's. An error's body names this, and a failure's cause is logged under it.
    read_id: str


# A reader's own error, or None if the readers have left or the server is stopping.
Outcome = SharedAnswer | Exception | None


class Reader(NamedTuple):
    id: str
    # Who its rate limit counts.
    bucket: str
    disconnected: OnDisconnect
    outcome: asyncio.Future[Outcome]


@dataclass(slots=True)
class Group:
    readers: list[Reader] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    previous_ended: asyncio.Future[None] | None = None

    def connected_reader(self) -> Reader | None:
        return next((reader for reader in self.readers if not reader.disconnected().done()), None)


class SharedReads:
    def __init__(self, threads: Threads, open_requests: OpenRequests) -> None:
        self.threads, self.open_requests = threads, open_requests
        self.routes = dict(feed_routes())
        # Thousands of waiters with different queries must not queue ahead of new requests.
        self.rereads = asyncio.Semaphore(MOST_REREADS)
        # Threads close groups while the event loop adds to them.
        self.lock = Lock()
        self.gathering: dict[ReadKey, Group] = {}
        self.under_way: dict[ReadKey, Group] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        self.failed_at = -float("inf")

    def join(
        self, key: ReadKey, id: str, bucket: str, disconnected: OnDisconnect
    ) -> asyncio.Future[Outcome]:
        loop = asyncio.get_running_loop()
        with self.lock:
            if not (group := self.gathering.get(key)):
                group = self.gathering[key] = Group()
                self.tasks.add(task := loop.create_task(self.serve(key, group)))
                task.add_done_callback(self.tasks.discard)
            group.readers.append(reader := Reader(id, bucket, disconnected, loop.create_future()))
        return reader.outcome

    def close(self, key: ReadKey, group: Group) -> None:
        """Before the read: a later reader may have made a write that it would miss."""
        with self.lock:
            if self.gathering.get(key) is group:
                del self.gathering[key]

    async def serve(self, key: ReadKey, group: Group) -> None:
        if key in self.under_way:
            group.previous_ended = asyncio.get_running_loop().create_future()
            await pause(group.previous_ended, GATHER_SECONDS)
        self.under_way[key] = group
        try:
            outcomes = await (self.reread if key.is_reread else self.read)(key, group)
        except Exception as error:
            self.close(key, group)
            is_wanted = not isinstance(error, ConnectionAbortedError)
            outcomes = [error if is_wanted else None] * len(group.readers)
        if self.under_way.get(key) is group:
            del self.under_way[key]
        if (following := self.gathering.get(key)) and following.previous_ended:
            wake([following.previous_ended])
        for reader, outcome in zip(group.readers, outcomes, strict=True):
            if not reader.outcome.done():
                reader.outcome.set_result(outcome)

    async def read(self, key: ReadKey, group: Group) -> list[Outcome]:
        def within_limits() -> list[Outcome]:
            # Only now, so that the queue holds one read of a key however many want it.
            self.close(key, group)
            if key.own:
                return [self.run_view(key, group)]
            scope = self.routes[key.path].throttle_scope
            refusals = throttling.spend_each([it.bucket for it in group.readers], scope)
            answer = None if all(refusals) else self.run_view(key, group)
            return [refusal or answer for refusal in refusals]

        reader: Reader | None = group.readers[0]
        while reader:
            with suppress(ConnectionAbortedError):
                return await self.threads.feeds.run(within_limits, reader.disconnected, group.began)
            # The read was dropped with that reader, but another may still want it.
            reader = group.connected_reader()
        raise ConnectionAbortedError

    async def reread(self, key: ReadKey, group: Group) -> list[Outcome]:
        """A long poll or a stream was counted against its limit when it arrived."""
        async with self.rereads:
            self.close(key, group)
            if self.open_requests.is_stopping or not group.connected_reader():
                raise ConnectionAbortedError
            # Otherwise each group would wait its turn to find the database down.
            if self.failed_at > group.began:
                raise Busy("The database is unavailable. Try again shortly.")
            try:
                answer = await self.threads.feeds.run(partial(self.run_view, key, group), None)
            except Busy:
                self.failed_at = time.monotonic()
                raise
        if answer.status == 503:
            self.failed_at = time.monotonic()
        return [answer] * len(group.readers)

    def run_view(self, key: ReadKey, group: Group) -> SharedAnswer:
        request, malformed = request_of(_scope_of(key), io.BytesIO())
        if malformed:
            raise malformed
        request.META[REQUEST_ID] = read_id = group.readers[0].id
        handler = self.routes[key.path].shared_handler or self.threads.django.get_response
        answer = respond(handler, request)
        common = [header for header in answer.headers if header[0] != ID_HEADER]
        return SharedAnswer(answer.status, common, answer.body, answer.next_read, read_id)


def _scope_of(key: ReadKey) -> Scope:
    if key.own:
        scope = protocol.first_read(protocol.without_headers(key.own.scope, *protocol.BODY_HEADERS))
        return protocol.reread(scope, key.query) if key.is_reread else scope
    return {
        "method": "GET",
        "path": key.path,
        "query_string": key.query,
        "headers": [(b"last-event-id", key.last_event_id)] if key.last_event_id else [],
        READ_CONTEXT: ReadContext(key.is_reread, is_counted=True),
    }
