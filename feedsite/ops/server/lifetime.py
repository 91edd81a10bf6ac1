"""What starts and stops with a worker process."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from changes import upkeep


@contextmanager
def worker(on_stop: Callable[[], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    # Granian reports a shutdown only once all requests have ended, too late to end the held ones.
    for number in (signal.SIGINT, signal.SIGTERM):
        _also_on(number, lambda: loop.call_soon_threadsafe(on_stop))
    orphaned = loop.create_task(_follow_parent())
    stop_upkeep = upkeep.start()
    try:
        yield
    finally:
        stop_upkeep.set()
        orphaned.cancel()


def _also_on(number: signal.Signals, action: Callable[[], object]) -> None:
    first = signal.getsignal(number)

    def handler(*args: Any) -> None:
        action()
        if callable(first):
            first(*args)

    signal.signal(number, handler)


async def _follow_parent() -> None:
    """After a kill -9 of `serve`, a worker left alone would keep the port."""
    parent = multiprocessing.parent_process()
    assert parent
    while os.getppid() == parent.pid:
        await asyncio.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    await asyncio.sleep(3)
    os._exit(1)
