"""What starts and stops with a worker process."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from changes import upkeep


@contextmanager
def worker() -> Iterator[None]:
    orphaned = asyncio.create_task(_follow_parent())
    stop_upkeep = upkeep.start()
    try:
        yield
    finally:
        stop_upkeep.set()
        orphaned.cancel()


async def _follow_parent() -> None:
    """After a kill -9 of `serve`, a worker left alone would keep the port."""
    parent = multiprocessing.parent_process()
    assert parent
    while os.getppid() == parent.pid:
        await asyncio.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    await asyncio.sleep(3)
    os._exit(1)
