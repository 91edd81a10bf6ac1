"""Runs the application under granian."""

import gc
import multiprocessing
import resource
from collections.abc import Callable

from django.conf import settings
from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels

from feedsite.ops.server.asgi import Application

SPARE_CONNECTIONS = 2000
KILL_SECONDS = 3


def run(address: str, port: int, workers: int, on_listening: Callable[[], None]) -> None:
    # Workers inherit the loaded project, and the FEEDSITE_URL that `serve` settled on.
    multiprocessing.set_start_method("fork", force=True)
    connections = settings.WAITERS_PER_PROCESS + SPARE_CONNECTIONS
    _allow_open_files(connections + 200)
    server = Granian(
        "feedsite",
        address=address,
        port=port,
        workers=workers,
        interface=Interfaces.ASGI,
        http=HTTPModes.http1,
        websockets=False,
        # Granian counts idle and waiting connections against this.
        backpressure=connections,
        backlog=4096,
        respawn_failed_workers=True,
        workers_kill_timeout=KILL_SECONDS,
        log_level=LogLevels.warning,
        log_dictconfig=settings.LOGGING,
    )
    # What is loaded by now lives for ever, so collections need not visit it.
    gc.collect()
    gc.freeze()
    first = multiprocessing.Lock()

    def once() -> None:
        if first.acquire(block=False):
            on_listening()

    server.serve(target_loader=lambda: Application(once), wrap_loader=False)


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )
