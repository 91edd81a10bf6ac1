"""A thin ASGI layer: bodies are read and waiters held on the event loop, views run in threads.

Django's own ASGI handler gives each request a thread, and keeps it while the request waits.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing

from django.conf import settings

from changes.errors import Refusal
from changes.views.open_requests import Answer
from changes.views.protocol import Receive, Scope, Send
from feedsite.ops.server import lifetime
from feedsite.ops.server.capacity import Capacity
from feedsite.ops.server.clients import DISCONNECTED, Client
from feedsite.ops.server.pools import Busy
from feedsite.ops.server.readers import Readers
from feedsite.ops.server.threads import Threads, refuse, request_of
from feedsite.web import request_log


class Application:
    def __init__(self, capacity: Capacity, on_listening: Callable[[], None]) -> None:
        self.on_listening = on_listening
        self.threads = Threads(capacity.threads)
        self.readers = Readers(self.threads, capacity.waiters)
        self.prefix = settings.FORCE_SCRIPT_NAME or ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.lifespan(receive, send)
            return
        # Paths work with and without the prefix, so health checks need not know it.
        if not f"{scope['path']}/".startswith(f"{self.prefix}/"):
            scope["path"] = self.prefix + scope["path"]
        elif scope["path"] == self.prefix:
            scope["path"] += "/"
        with closing(Client(receive, send)) as client:
            serve = self.readers.serve if self.readers.takes(scope) else self.answer
            if answer := await serve(scope, client):
                await client.answer(answer)

    async def lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        self.readers.open_requests.release_on_signals()
        with lifetime.worker():
            await send({"type": "lifespan.startup.complete"})
            # Granian opens its socket before it lets the loop run on.
            asyncio.get_running_loop().call_later(0.05, self.on_listening)
            await receive()
        self.readers.log.flush()
        await send({"type": "lifespan.shutdown.complete"})

    async def answer(self, scope: Scope, client: Client) -> Answer:
        request, malformed = request_of(scope, client.body)
        if malformed:
            return refuse(request, malformed)
        try:
            if "CONTENT_LENGTH" in request.META or "HTTP_TRANSFER_ENCODING" in request.META:
                await client.read_body(request)
            if request.path_info == "/healthz" and client.bodies.is_overloaded:
                raise Busy("The server has no room for more requests' bodies.")
            request.META[request_log.WRITER] = self.readers.log.writer_for_threads()
            answer = await self.threads.answer(request, client.disconnected)
            # A write's answer cannot be refused, since the write is done.
            if request.method == "GET":
                client.reserve_memory_for(answer)
            elif request.method == "POST" and answer.status < 400:
                self.readers.open_requests.watcher.scan_soon()
        except Refusal as refusal:
            return refuse(request, refusal)
        except ConnectionAbortedError:
            return DISCONNECTED
        return answer
