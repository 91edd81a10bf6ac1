"""The few ASGI messages that holding a request needs."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from changes.views.holding import Answer

# How long a client may take nothing.
STALL_SECONDS = 15
PIECE = 256 * 1024

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]


def stream_start(first: Answer) -> dict[str, Any]:
    headers = [pair for pair in first.headers if pair[0].lower() != b"content-length"]
    return {"type": "http.response.start", "status": first.status, "headers": headers}


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def pieces(body: bytes) -> Iterator[dict[str, Any]]:
    """A server takes a whole body at once, but a piece only when there is room."""
    for start in range(0, len(body), PIECE):
        yield {"type": "http.response.body", "body": body[start : start + PIECE], "more_body": True}
