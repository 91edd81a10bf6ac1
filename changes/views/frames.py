"""Server-sent events. Only an event ends in a blank line: some clients report each one."""

from collections.abc import Iterable

CONTENT_TYPE = "text/event-stream"
COMMENT = ":\n"


def events(items: Iterable[tuple[str, str]]) -> str:
    """Frames for pairs of cursor and JSON."""
    return "".join([f"id: {cursor}\ndata: {item}\n\n" for cursor, item in items])


def checkpoint(cursor: str) -> str:
    """A frame that moves the id that a client reconnects with, and carries no event."""
    return f"{COMMENT}id: {cursor}\n\n"


def retry(seconds: float) -> str:
    return f"retry: {round(seconds * 1000)}\n"


def resync(body: bytes) -> bytes:
    lines = b"".join(b"data: " + line + b"\n" for line in body.splitlines())
    return b"event: resync\n" + lines + b"\n"
