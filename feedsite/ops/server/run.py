"""Runs the application under granian."""

import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

from django.conf import settings
from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels

from feedsite.ops.database import timeouts
from feedsite.ops.server import garbage
from feedsite.ops.server.asgi import Application
from feedsite.ops.server.capacity import Capacity
from feedsite.ops.server.clients import drop_stalled_clients

KILL_SECONDS = 3
RESPAWN_SECONDS = 0.5
# After each query a thread may wait this long for a busy event loop. Python's default is 5 ms.
SWITCH_SECONDS = 0.0005


class Server(Granian):  # type: ignore[misc,valid-type]
    def _spawn_worker(self, idx: int, target: Callable[..., None], callback_loader: Any) -> Any:
        """Granian has no setting for socket options, so each worker binds its socket here."""

        def work(number: int, name: str, loader: Any, sockets: Any, *rest: Any) -> None:
            (address, bound), shared = sockets
            bound = bound or address.build()
            drop_stalled_clients(bound.get_fd())
            target(number, name, loader, ((None, bound), shared), *rest)

        return super()._spawn_worker(idx, work, callback_loader)

    def _respawn_workers(self, *args: Any, **kwargs: Any) -> None:
        """Granian would end the whole server when a worker dies twice in a few seconds."""
        time.sleep(RESPAWN_SECONDS)
        super()._respawn_workers(*args, **kwargs)
        self.respawned_wrks.clear()


def run(
    address: str, port: int, workers: int, capacity: Capacity, on_listening: Callable[[], None]
) -> None:
    # Workers inherit the loaded project, and the FEEDSITE_URL that `serve` settled on.
    multiprocessing.set_start_method("fork", force=True)
    timeouts.enable()
    server = Server(
        "feedsite",
        address=address,
        port=port,
        workers=workers,
        interface=Interfaces.ASGI,
        http=HTTPModes.http1,
        websockets=False,
        # Granian counts idle and waiting connections against this.
        backpressure=capacity.clients,
        backlog=4096,
        respawn_failed_workers=True,
        workers_kill_timeout=KILL_SECONDS,
        log_level=LogLevels.warning,
        log_dictconfig=settings.LOGGING,
    )
    garbage.freeze()
    sys.setswitchinterval(SWITCH_SECONDS)
    first = multiprocessing.Lock()

    def once() -> None:
        if first.acquire(block=False):
            on_listening()

    server.serve(target_loader=lambda: Application(capacity, once), wrap_loader=False)
