"""Runs Django for the event loop, with one hop to a thread and back."""

import time
from functools import partial
from typing import IO

from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponseBase

from changes.errors import Refusal
from changes.views.open_requests import Answer, OnDisconnect
from changes.views.protocol import Scope
from changes.views.watcher import read_context_of
from feedsite.ops.monitoring import ARRIVED
from feedsite.ops.server import garbage
from feedsite.ops.server.pools import Busy, Pool
from feedsite.web import errors, middleware

HEALTH_SECONDS = 1.8


class Threads:
    def __init__(self, count: int) -> None:
        self.django = BaseHandler()
        self.django.load_middleware()
        # Apart, so that requests stuck behind one lock cannot take every thread from the others.
        readers = max(1, count // 4)
        self.feeds, self.reads = Pool("feed", readers), Pool("read", readers)
        self.writes = Pool("write", count - 2 * readers)
        self.health = Pool("health", 1, HEALTH_SECONDS)

    async def answer(self, request: HttpRequest, disconnected: OnDisconnect) -> Answer:
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            pool = self.writes
        elif request.path_info != "/healthz":
            pool = self.reads
        elif any(pool.is_overloaded for pool in (self.feeds, self.reads, self.writes)):
            raise Busy("The server is refusing requests that it has no time for.")
        else:
            pool = self.health
            request.META[ARRIVED] = time.monotonic()
        return await pool.run(partial(respond, self.django.get_response, request), disconnected)


def respond(handler: middleware.Handler, request: HttpRequest) -> Answer:
    response = handler(request)
    try:
        answer = pack(response)
    finally:
        response.close()
    # Neither a static file nor a body that is too large was ever in a view's hands.
    if not (response.streaming or answer.status == 413):
        garbage.dispose_of(response, int(request.META.get("CONTENT_LENGTH", 0)) + len(answer.body))
    if (context := read_context_of(request)) and answer.status == 200:
        answer.next_read = context.next_read
    return answer


def request_of(scope: Scope, body: IO[bytes]) -> tuple[ASGIRequest, Refusal | None]:
    try:
        return ASGIRequest(scope, body), None
    except (ValueError, LookupError):
        message = "The query string or the Content-Type header is malformed."
        bare = ASGIRequest({**scope, "query_string": b"", "headers": []}, body)
        return bare, Refusal(message, code="bad_request")


def refuse(request: HttpRequest, error: Exception) -> Answer:
    middleware.identify(request)
    answer = pack(middleware.finish(request, errors.respond(request, error)))
    if answer.status == 503:
        # An idle connection would keep the place of a client that could be served.
        answer.headers.append((b"Connection", b"close"))
    return answer


def pack(response: HttpResponseBase) -> Answer:
    body = b"".join(response)
    headers = [*response.items()]
    headers += [("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values()]
    if body and "Content-Length" not in response:
        headers.append(("Content-Length", str(len(body))))
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers]
    return Answer(response.status_code, encoded, body)
