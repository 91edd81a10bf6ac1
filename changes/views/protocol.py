"""The few ASGI messages that a waiting request needs."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl

from changes.views.open_requests import Answer
from changes.views.watcher import READ_CONTEXT, ReadContext

# How long a client may accept no data before it is dropped.
STALL_SECONDS = 15
PIECE = 256 * 1024
BODY_HEADERS = (b"content-length", b"transfer-encoding")

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]


def without_headers(scope: Scope, *names: bytes) -> Scope:
    return {**scope, "headers": [pair for pair in scope["headers"] if pair[0] not in names]}


def first_read(scope: Scope) -> Scope:
    """The request, with a `ReadContext` that tells the view that it may wait."""
    is_stream = ("stream", "sse") in parse_qsl(scope["query_string"].decode("latin-1"))
    # Turn compression off, since a middleware would compress each page of a stream separately.
    scope = without_headers(scope, b"accept-encoding") if is_stream else scope
    return {**scope, READ_CONTEXT: ReadContext()}


def reread(scope: Scope, query: bytes) -> Scope:
    """The same request with a `NextRead`'s query. Asking for `now` again would skip the news."""
    # Last-Event-ID would override the newer cursor.
    scope = without_headers(scope, b"last-event-id", *BODY_HEADERS)
    context = ReadContext(is_reread=True, is_counted=True)
    return {**scope, "query_string": query, READ_CONTEXT: context}


def stream_start(first: Answer) -> dict[str, Any]:
    headers = [pair for pair in first.headers if pair[0].lower() != b"content-length"]
    return {"type": "http.response.start", "status": first.status, "headers": headers}


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def pieces(body: bytes) -> Iterator[dict[str, Any]]:
    """Split a body into messages, since a server waits for buffer room only between messages."""
    for start in range(0, len(body), PIECE):
        yield {"type": "http.response.body", "body": body[start : start + PIECE], "more_body": True}
