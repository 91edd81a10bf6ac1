"""Background jobs. Any number of processes may run them, and one on a host claims each slow run."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from django.db import DatabaseError, Error, connection
from filelock import FileLock, Timeout

from changes.conf import conf
from changes.errors import RetryLater
from changes.feeds import Feed, registry
from changes.install import levelling
from changes.log import numbering, pruning, reading
from changes.recovery import epochs, witness
from changes.utils.ids import digest
from changes.utils.rarely import rarely

logger = logging.getLogger(__name__)

Job = Callable[[], object]
_jobs: list[tuple[float, str, Job]] = []
_services: list[Callable[[threading.Event], None]] = []


def every(seconds: float, job: Job) -> None:
    """Add a job. Call this from an AppConfig's `ready`."""
    _jobs.append((seconds, f"{job.__module__}.{job.__name__}", job))


def always(service: Callable[[threading.Event], None]) -> None:
    """Add a job that runs until the event is set, and is started again if it fails."""
    _services.append(service)


def prepare() -> None:
    """Run once, before the first request is served."""
    witness.check()
    # The state folder may have been rolled back with the database, leaving no sign of it.
    epochs.reserve({})
    epochs.serve_test_events(conf.SERVE_TEST_EVENTS)
    witness.check()


def number_backlogs() -> None:
    """Pick up after other programs, bulk writes, and writers that died after their commit."""
    # A batch of each in turn, so that one feed's backlog does not hold up another's.
    while any([_number_some(feed) for feed in registry.values()]):  # noqa: C419
        pass


def _number_some(feed: Feed) -> bool:
    if not reading.peek(feed).backlog:
        return False
    try:
        return numbering.number_aside(feed)
    except DatabaseError as error:
        _warn(feed.name, error)
        return False


@rarely
def _warn(feed: str, error: Error) -> None:
    logger.error("Events of the feed %s wait to be numbered: %s", feed, error)


def finish() -> None:
    """Run once, after the last request: the final events count for the next restore check."""

    def last_look() -> None:
        with suppress(Error, RetryLater):
            witness.check()
        connection.close()

    # A locked or unreachable database must not hold up the shutdown.
    thread = threading.Thread(target=last_look, daemon=True)
    thread.start()
    thread.join(timeout=1)


def start() -> threading.Event:
    """Run each job on a thread of its own, until the returned event is set."""
    stop = threading.Event()
    for job in _jobs + [(0.5, it.__module__, partial(it, stop)) for it in _services]:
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
            if not (failing or stop.is_set()):
                trace = not isinstance(error, Error | RetryLater)
                logger.error("Upkeep (%s) failed: %s", name, error, exc_info=trace)
            failing = True
        if failing or seconds > 1:
            connection.close()
        stop.wait(seconds)
    connection.close()


@contextmanager
def _claim(name: str, seconds: float) -> Iterator[bool]:
    """False if another process on this host is running the job, or has just run it."""
    # A frozen process would keep its claim, so the jobs that cannot wait are run by all.
    if not conf.STATE_DIR or seconds < 1:
        yield True
        return
    database = [connection.settings_dict[part] for part in ("NAME", "HOST", "PORT")]
    last_run = Path(conf.STATE_DIR, f"job-{digest(name, *database)}")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(f"{last_run}.lock", mode=0o600).acquire(blocking=False))
            age = time.time() - last_run.stat().st_mtime if last_run.exists() else seconds
            if mine := not 0 <= age < seconds / 2:
                last_run.touch(mode=0o600)
        except OSError as error:
            # On a full disk the job may be what frees it.
            mine = not isinstance(error, Timeout)
        yield mine


every(0.25, witness.check)
every(0.25, number_backlogs)
every(5, levelling.mend)
every(60, pruning.prune_all)
