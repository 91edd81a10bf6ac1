"""Talks to one client, holding only so many bytes for all of them, and only for so long."""

import asyncio
import io
import os
import socket
import time
from contextlib import suppress

from django.http import HttpRequest

from changes.errors import Refusal
from changes.views import protocol
from changes.views.open_requests import Answer
from changes.views.protocol import STALL_SECONDS, Receive, Send
from feedsite.ops.server.pools import Busy
from feedsite.web import middleware

BODY_SECONDS = 30
SEND_SECONDS = 120
MEGABYTE = 1024 * 1024
# For a client that has left. ASGI still wants an answer.
DISCONNECTED = Answer(400, [], b"")


class MemoryBudget:
    def __init__(self, size: int) -> None:
        self.left, self.refused_at = size, -float("inf")

    @property
    def is_overloaded(self) -> bool:
        return self.left < middleware.MAX_BODY or time.monotonic() - self.refused_at < 1

    def take(self, size: int) -> None:
        if size > self.left:
            self.refused_at = time.monotonic()
            raise Busy
        self.left -= size


class Client:
    # A worker's share of memory for each. Uploads are apart, so that they cannot keep notes out.
    bodies, uploads = MemoryBudget(24 * MEGABYTE), MemoryBudget(16 * MEGABYTE)
    outbound = MemoryBudget(48 * MEGABYTE)

    def __init__(self, receive: Receive, send: Send) -> None:
        self.receive, self.send = receive, send
        self.body, self.inbound = io.BytesIO(), self.bodies
        self.received = self.sending = 0
        self.hang_up: asyncio.Future[None] | None = None

    def close(self) -> None:
        self.inbound.left += self.received
        self.outbound.left += self.sending
        self.body.close()
        if self.hang_up:
            self.hang_up.cancel()

    def disconnected(self) -> asyncio.Future[None]:
        """Done once the client has hung up. Call it after the body has been read."""
        self.hang_up = self.hang_up or asyncio.create_task(protocol.hang_up(self.receive))
        return self.hang_up

    async def read_body(self, request: HttpRequest) -> None:
        """Stops once past the limit, and leaves the middleware to refuse the length."""
        limit, declared = middleware.body_limit(request), int(request.META.get("CONTENT_LENGTH", 0))
        more = declared <= limit
        if (declared or limit) > middleware.MAX_BODY:
            self.inbound = self.uploads
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while more and self.received <= limit:
                    message = await self.receive()
                    if message["type"] == "http.disconnect":
                        raise ConnectionAbortedError
                    self.inbound.take(len(message["body"]))
                    self.received += self.body.write(message["body"])
                    more = message["more_body"]
        except TimeoutError:
            late = f"The body did not arrive within {BODY_SECONDS} s."
            raise Refusal(late, code="request_timeout", status=408) from None
        # Half a text is still a valid note, and must not be stored as one.
        if self.received < declared <= limit:
            raise ConnectionAbortedError
        request.META["CONTENT_LENGTH"] = str(max(declared, self.received))
        self.body.seek(0)

    def reserve_memory_for(self, answer: Answer) -> None:
        # Up to one piece fits in the system's own buffers.
        if len(answer.body) > protocol.PIECE:
            self.outbound.take(len(answer.body))
            self.sending = len(answer.body)

    async def answer(self, answer: Answer) -> None:
        status, headers, body = answer.status, answer.headers, answer.body
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        if not self.sending:
            await self.send({"type": "http.response.body", "body": body})
            return
        with suppress(TimeoutError):
            await self.send_pieces(body)
        await self.end()

    async def send_page(self, body: bytes) -> None:
        """Of a stream. Raises Busy if there is no room for it."""
        self.outbound.take(len(body))
        try:
            await self.send_pieces(body)
        finally:
            self.outbound.left += len(body)

    async def send_pieces(self, body: bytes) -> None:
        # Linux drops a client that takes nothing, so this limit is for one that drips.
        async with asyncio.timeout(SEND_SECONDS):
            for piece in protocol.pieces(body):
                await self.send(piece)

    async def end(self) -> None:
        await self.send({"type": "http.response.body", "body": b""})


def drop_stalled_clients(descriptor: int) -> None:
    """Have Linux end each connection that takes no data. Call it before the socket listens."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
