"""Background jobs. Any number of processes may run them, and one on each host claims each run."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from django.db import Error, connection
from filelock import FileLock, Timeout

from changes.conf import conf
from changes.feeds import Feed, registry
from changes.install import levelling
from changes.log import numbering, pruning, reading
from changes.recovery import epochs, witness
from changes.utils.ids import digest

logger = logging.getLogger(__name__)

Job = Callable[[], object]
_jobs: list[tuple[float, str, Job]] = []


def every(seconds: float, job: Job) -> None:
    """Add a job. Call this from an AppConfig's `ready`."""
    _jobs.append((seconds, f"{job.__module__}.{job.__name__}", job))


def prepare() -> None:
    """Run once, before the first request is served."""
    witness.check()
    # The state folder may have been rolled back with the database, leaving no sign of it.
    epochs.reserve({})
    epochs.serve_test_events(conf.SERVE_TEST_EVENTS)
    witness.check()


def number_backlog(feed: Feed) -> None:
    """Pick up after other programs, bulk writes, and writers that died after their commit."""
    if reading.peek(feed).backlog:
        numbering.number_all(feed, numbering.PATIENCE)


def finish() -> None:
    """Run once, after the last request: the final events count for the next restore check."""

    def last_look() -> None:
        with suppress(Error):
            witness.check()
        connection.close()

    # A locked or unreachable database must not hold up the shutdown.
    thread = threading.Thread(target=last_look, daemon=True)
    thread.start()
    thread.join(timeout=1)


def start() -> threading.Event:
    """Run each job on a thread of its own, until the returned event is set."""
    stop = threading.Event()
    # Apart, so that one feed's backlog does not hold up another's.
    feeds = [(0.25, f"numbering {n}", partial(number_backlog, f)) for n, f in registry.items()]
    for job in [*_jobs, *feeds]:
        threading.Thread(target=_repeat, args=(*job, stop), daemon=True).start()
    return stop


def _repeat(seconds: float, name: str, job: Job, stop: threading.Event) -> None:
    failing = False
    while not stop.is_set():
        try:
            with _claim(name, seconds) as mine:
                if mine:
                    job()
            failing = False
        except Exception as error:
            if not failing:
                trace = not isinstance(error, Error)
                logger.error("Upkeep (%s) failed: %s", name, error, exc_info=trace)
            failing = True
        if failing or seconds > 1:
            connection.close()
        stop.wait(seconds)
    connection.close()


@contextmanager
def _claim(name: str, seconds: float) -> Iterator[bool]:
    """False if another process on this host is running the job, or has just run it."""
    if not conf.STATE_DIR:
        yield True
        return
    database = [connection.settings_dict[part] for part in ("NAME", "HOST", "PORT")]
    last_run = Path(conf.STATE_DIR, f"job-{digest(name, *database)}")
    try:
        lock = FileLock(f"{last_run}.lock", mode=0o600).acquire(blocking=False)
    except Timeout:
        yield False
        return
    with lock:
        age = time.time() - last_run.stat().st_mtime if last_run.exists() else seconds
        if mine := not 0 <= age < seconds / 2:
            last_run.touch(mode=0o600)
        yield mine


every(0.25, witness.check)
every(5, levelling.mend)
every(60, pruning.prune_all)
