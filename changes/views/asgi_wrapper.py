"""Wraps a project's ASGI application, and keeps long polls and streams open until there is news."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qs

from changes.views import protocol
from changes.views.open_requests import Answer, OpenRequests
from changes.views.protocol import Receive, Scope, Send
from changes.views.watcher import READ_CONTEXT, NextRead

# The most re-reads at once. Django gives each a thread and a database connection.
MOST_READS = 4


class Waiting:
    def __init__(self, inner: Callable[[Scope, Receive, Send], Awaitable[None]], most: int) -> None:
        self.inner, self.free = inner, most
        self.read_limit = asyncio.Semaphore(MOST_READS)

    @cached_property
    def open_requests(self) -> OpenRequests:
        open_requests = OpenRequests()
        if threading.current_thread() is threading.main_thread():
            open_requests.release_on_signals()
        return open_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = (
            parse_qs(scope["query_string"].decode("latin-1"))
            if scope.get("method") == "GET"
            else {}
        )
        if not (self.free and asked.keys() & {"wait", "stream"}):
            return await self.inner(scope, receive, send)
        scope = protocol.first_read(scope)
        self.free -= 1
        try:
            if answer := await self.ask(scope, receive, send):
                await self.keep_open(answer, scope, receive, send)
        finally:
            self.free += 1

    async def ask(self, scope: Scope, receive: Receive, send: Send | None) -> Answer | None:
        """Run the request, and return its answer, or pass it to `send` if it need not wait."""
        messages = []

        async def keep(message: dict[str, Any]) -> None:
            if send and not scope[READ_CONTEXT].next_read:
                await send(message)
            else:
                messages.append(message)

        await self.inner(scope, receive, keep)
        if not messages:
            return None
        start, body = messages[0], b"".join([it.get("body", b"") for it in messages[1:]])
        next_read = scope[READ_CONTEXT].next_read if start["status"] == 200 else None
        return Answer(start["status"], list(start["headers"]), body, next_read)

    async def keep_open(self, answer: Answer, scope: Scope, receive: Receive, send: Send) -> None:
        async def read(next_read: NextRead) -> Answer | None:
            # Readers share no read here, since the project's middleware may tell them apart.
            async with self.read_limit:
                if disconnected.done() or self.open_requests.is_stopping:
                    return None
                request = asyncio.Queue[dict[str, Any]]()
                request.put_nowait({"type": "http.request"})
                again = protocol.reread(scope, next_read.query_string.encode())
                return await self.ask(again, request.get, None)

        disconnected = asyncio.create_task(protocol.hang_up(receive))
        try:
            if answer.is_stream:
                await send(protocol.stream_start(answer))
                await self.open_requests.stream(
                    answer, read, lambda: disconnected, partial(_send_body, send)
                )
            else:
                answer = await self.open_requests.wait(answer, read, lambda: disconnected)
                start = {"status": answer.status, "headers": answer.headers}
                await send({"type": "http.response.start", **start})
                await _send_body(send, answer.body)
            await send({"type": "http.response.body"})
        except TimeoutError:
            # Abort the transport: ASGI cannot drop a client, and uvicorn would flush for ever.
            with suppress(AttributeError):
                send.__self__.transport.abort()  # type: ignore[attr-defined]
                await disconnected
        finally:
            disconnected.cancel()


async def _send_body(send: Send, body: bytes) -> None:
    for piece in protocol.pieces(body):
        async with asyncio.timeout(protocol.STALL_SECONDS):
            await send(piece)
