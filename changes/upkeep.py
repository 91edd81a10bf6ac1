"""Background jobs. Any number of processes may run them at once."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from django.db import Error, connection

from changes.conf import conf
from changes.log import numbering, pruning
from changes.recovery import epochs, witness

logger = logging.getLogger(__name__)

Job = Callable[[], object]
_jobs: list[tuple[float, Job]] = []


def every(seconds: float, job: Job) -> None:
    """Add a job. Call this from an AppConfig's `ready`."""
    _jobs.append((seconds, job))


def prepare() -> None:
    """Run once, before the first request is served."""
    witness.check()
    # The state folder may have been rolled back with the database, leaving no sign of it.
    epochs.reserve({})
    epochs.serve_test_events(conf.SERVE_TEST_EVENTS)
    keep_up()


def keep_up() -> None:
    witness.check()
    numbering.number_leftovers()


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
    for seconds, job in _jobs:
        threading.Thread(target=_repeat, args=(job, seconds, stop), daemon=True).start()
    return stop


def _repeat(job: Job, seconds: float, stop: threading.Event) -> None:
    failing = False
    while not stop.is_set():
        try:
            job()
            failing = False
        except Exception as error:
            if not failing:
                trace = not isinstance(error, Error)
                logger.error("Upkeep (%s) failed: %s", job.__name__, error, exc_info=trace)
            failing = True
        if failing or seconds > 10:
            connection.close()
        stop.wait(seconds)
    connection.close()


every(0.25, keep_up)
every(60, pruning.prune_all)
