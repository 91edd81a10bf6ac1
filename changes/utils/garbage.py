"""Keeps Python's collector from rescanning the heap while a large batch is in memory."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# More objects than a batch has alive at once. At the default, scans take a fifth of its time.
THRESHOLD = 200_000

_raised = threading.Lock()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the collector's threshold. It is process-wide, so one thread at a time changes it."""
    if not _raised.acquire(blocking=False):
        yield
        return
    # Zero means that the project has turned the collector off.
    usual = gc.get_threshold()[0]
    gc.set_threshold(raised := usual and max(usual, THRESHOLD))
    try:
        yield
    finally:
        # Keep any threshold that the project has set meanwhile.
        if gc.get_threshold()[0] == raised:
            gc.set_threshold(usual)
        _raised.release()
