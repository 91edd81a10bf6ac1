"""A connection is only an open file, so each thread keeps its own."""

import threading
from contextlib import AbstractContextManager, nullcontext

from changes.client.connections import Lane


def pooled() -> AbstractContextManager[None]:
    return nullcontext()


def borrowing(lane: Lane) -> AbstractContextManager[None]:
    return nullcontext()


def release() -> None:
    """Nobody waits for it."""


def revoke(thread: threading.Thread) -> None:
    """Only its own thread can end its transaction."""
