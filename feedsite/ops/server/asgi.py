"""A thin ASGI layer: bodies are read and long polls held on the event loop, views run in threads.

Django's own ASGI handler gives each request a thread, and keeps it while the request waits.
"""

import asyncio
import io
from collections.abc import Awaitable, Callable
from typing import Any

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest

from changes.errors import Refusal
from changes.views.waiting import HOLD
from feedsite.ops.server import lifetime
from feedsite.ops.server.long_polls import LongPolls
from feedsite.ops.server.threads import Answer, Threads, pack
from feedsite.web import errors, middleware

BODY_SECONDS = 30

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]


class Application:
    def __init__(self, on_listening: Callable[[], None]) -> None:
        self.on_listening = on_listening
        self.threads = Threads()
        self.long_polls = LongPolls(self.threads)
        self.prefix = settings.FORCE_SCRIPT_NAME or ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            with lifetime.worker(on_stop=self.long_polls.release_all):
                await send({"type": "lifespan.startup.complete"})
                # Granian opens its socket before it lets the loop run on.
                asyncio.get_running_loop().call_later(0.05, self.on_listening)
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
            return

        # Paths work with and without the prefix, so health checks need not know it.
        if not f"{scope['path']}/".startswith(f"{self.prefix}/"):
            scope["path"] = self.prefix + scope["path"]
        elif scope["path"] == self.prefix:
            scope["path"] += "/"
        try:
            status, headers, body = await self.answer(scope, receive)
        except ConnectionAbortedError:
            status, headers, body = Answer(400, [], b"")
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def answer(self, scope: Scope, receive: Receive) -> Answer:
        body = io.BytesIO()
        try:
            request = ASGIRequest(scope, body)
        except (ValueError, LookupError):
            request = ASGIRequest({**scope, "query_string": b"", "headers": []}, body)
            message = "The query string or the Content-Type header is malformed."
            return refuse(request, Refusal(message, code="bad_request"))
        try:
            if "CONTENT_LENGTH" in request.META or "HTTP_TRANSFER_ENCODING" in request.META:
                await read_body(request, receive, body)
            request.META[HOLD] = None
            answer = await self.threads.answer(request)
            if request.META[HOLD]:
                return await self.long_polls.hold(request, answer, lambda: hang_up(receive))
        except Refusal as refusal:
            return refuse(request, refusal)
        return answer


async def read_body(request: HttpRequest, receive: Receive, body: io.BytesIO) -> None:
    """Stops once past the limit, and leaves the edge to refuse the length."""
    limit = middleware.body_limit(request)
    declared = int(request.META.get("CONTENT_LENGTH", 0))
    more = declared <= limit
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while more and body.tell() <= limit:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ConnectionAbortedError
                body.write(message["body"])
                more = message["more_body"]
    except TimeoutError:
        late = f"The body did not arrive within {BODY_SECONDS} s."
        raise Refusal(late, code="request_timeout", status=408) from None
    # Half a text is still a valid note, and must not be stored as one.
    if body.tell() < declared <= limit:
        raise ConnectionAbortedError
    request.META["CONTENT_LENGTH"] = str(max(declared, body.tell()))
    body.seek(0)


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def refuse(request: HttpRequest, refusal: Refusal) -> Answer:
    request.META[HOLD] = None
    middleware.identify(request)
    return pack(middleware.finish(request, errors.respond(request, refusal)))
