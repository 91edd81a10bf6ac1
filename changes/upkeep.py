"""The engine's own background jobs, and what a server does before and after serving."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error

from changes import scheduler
from changes.backends import backend
from changes.client.connections import Lane
from changes.conf import conf
from changes.errors import RetryLater
from changes.install import table_check
from changes.log import audits, ends, liveness, pruning, rewrites
from changes.recovery import epochs, witness
from changes.subscriptions import check_requests, runner
from changes.utils.threads import as_job, in_background

# Two threads, since the first may be waiting for a database that has gone.
WATCHING: list[tuple[float, scheduler.Job]] = [
    (0.25, witness.check),
    (0.5, witness.keep_up_to_date),
]


def prepare() -> None:
    """Run once, before the first request is served."""
    witness.check()
    # Reserve positions: the state may have been rolled back with the database, unnoticed.
    epochs.reserve({})
    epochs.serve_test_events(conf.SERVE_TEST_EVENTS)
    witness.check()


def number_backlogs() -> None:
    """Number the writes that no reader has asked for yet."""
    # A batch of each in turn, so that one feed's backlog does not hold up another's.
    while any([ends.attend_to(end) for end in ends.read().values()]):  # noqa: C419
        backend.connections.release()


@contextmanager
def watching_for_restores() -> Iterator[None]:
    """For a command that runs subscriptions without the other jobs."""
    witness.check()
    stop = threading.Event()
    for seconds, job in WATCHING:
        scheduler.repeat(seconds, job, stop)
    try:
        yield
    finally:
        stop.set()
        finish()


def finish() -> None:
    """At shutdown, save the last events in the state for the next restore check."""

    def last_look() -> None:
        with in_background(), suppress(Error, RetryLater), as_job(Lane.URGENT):
            witness.check()
            witness.keep_up_to_date(None)

    # A locked or unreachable database must not hold up the shutdown.
    thread = threading.Thread(target=last_look, daemon=True)
    thread.start()
    thread.join(timeout=2)
    scheduler.wait_for_stopped(seconds=1)


def start() -> threading.Event:
    """Run these jobs and those of other apps, until the returned event is set."""
    for seconds, job in WATCHING:
        scheduler.every(seconds, job)
    scheduler.every(0.25, number_backlogs)
    scheduler.every(5, table_check.check_tables)
    scheduler.every(5, rewrites.repair_noted)
    scheduler.every(liveness.SECONDS, liveness.record)
    scheduler.every(60, pruning.prune_all)
    if audits.is_needed():
        scheduler.always(audits.run)
    if check_requests.is_needed():
        scheduler.every(1, check_requests.carry_out)
    if runner.is_needed():
        scheduler.always(runner.run)
    return scheduler.start()
