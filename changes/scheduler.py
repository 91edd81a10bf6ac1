"""Background jobs. Any number of processes may run them, also at the same time."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path

from django.db import Error, connection

from changes.conf import conf
from changes.errors import RetryLater
from changes.feeds import registry
from changes.pipeline import deploys
from changes.utils.ids import digest
from changes.utils.threads import as_job, in_background

logger = logging.getLogger(__name__)

Job = Callable[[], object]
_jobs: list[tuple[float, Job]] = []
_services: list[Callable[[threading.Event], None]] = []
# Each job's thread, and the event that ends it.
_threads: dict[threading.Thread, threading.Event] = {}


def every(seconds: float, job: Job) -> None:
    """Add a job. Call this from an AppConfig's `ready`."""
    _jobs.append((seconds, job))


def always(service: Callable[[threading.Event], None]) -> None:
    """Add a job that runs until the event is set, and is started again if it fails."""
    _services.append(service)


def start() -> threading.Event:
    """Run each job on a thread of its own, until the returned event is set."""
    stop = threading.Event()
    for seconds, job in _jobs:
        repeat(seconds, job, stop)
    for service in _services:
        repeat(0.5, update_wrapper(partial(service, stop), service), stop)
    return stop


def repeat(seconds: float, job: Job, stop: threading.Event) -> None:
    name = f"{job.__module__}.{job.__name__}"
    thread = threading.Thread(
        target=_repeat, args=(seconds, name, job, stop), name=name, daemon=True
    )
    thread.start()
    _threads[thread] = stop


def wait_for_stopped(seconds: float) -> None:
    """A thread that is inside the database's driver as the process exits can crash it."""
    deadline = time.monotonic() + seconds
    for thread, stop in list(_threads.items()):
        if stop.is_set():
            thread.join(max(0, deadline - time.monotonic()))
            del _threads[thread]


@in_background()
def _repeat(seconds: float, name: str, job: Job, stop: threading.Event) -> None:
    failing = False
    while not stop.is_set():
        try:
            if _is_due(name, seconds):
                with as_job():
                    job()
            failing = False
        except Exception as error:
            if not (failing or stop.is_set()):
                trace = not isinstance(error, Error | RetryLater)
                logger.error("Upkeep (%s) failed: %s", name, error, exc_info=trace)
            failing = True
        if failing:
            connection.close()
        stop.wait(seconds)


def _is_due(name: str, seconds: float) -> bool:
    """False if another process on this host has just begun the job. Otherwise it notes this run."""
    if not conf.STATE_DIR or seconds < 1:
        return True
    database = [connection.settings_dict[part] for part in ("NAME", "HOST", "PORT")]
    last_run = Path(conf.STATE_DIR, f"job-{digest(name, *database)}")
    # Ignore a recent run by another release, which may have done nothing during a deploy.
    code = digest([deploys.code_of(feed).whole for feed in registry.values()])
    # Run the job despite a file error: on a full disk, the job may be what frees space.
    with suppress(OSError):
        age = time.time() - last_run.stat().st_mtime if last_run.exists() else seconds
        if 0 <= age < seconds / 2 and last_run.read_text() == code:
            return False
        last_run.touch(mode=0o600)
        last_run.write_text(code)
    return True
