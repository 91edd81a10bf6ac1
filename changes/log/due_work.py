"""Work that a feed's head shows to be due, and that whoever reads the head starts.

That is a retry of held records, settling which code is in charge, and the repair after a takeover.
So none of them needs `upkeep`.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from functools import partial

from django.db import Error, connection

from changes.backends import backend
from changes.client.connections import Lane
from changes.feeds import Feed
from changes.log import heads, numbering, retries, rewrites
from changes.models import Cause, Rewrite
from changes.pipeline import deploys
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute
from changes.utils.threads import as_job, in_background

logger = logging.getLogger(__name__)

# Work that is still due after a run is another thread's or process's, so the next run waits.
PAUSE_SECONDS = 0.25
# A reader's process leaves a repair to `upkeep` for so long.
REPAIR_SECONDS = 12.0

# By feed and job.
_threads: dict[tuple[str, object], threading.Timer] = {}
_paused_until: dict[str, float] = {}
_starting = threading.Lock()


def run(feed: Feed, causes: Collection[Cause] = tuple(Cause)) -> bool:
    """Do what is due, for up to a minute. Returns whether this code is in charge."""
    deadline = time.monotonic() + retries.PASS_SECONDS
    # Checked between retries too, or earlier code could think that this code had gone.
    while is_in_charge := _check_in(feed):
        if time.monotonic() > deadline or not retries.retry_some(feed, causes):
            break
        backend.connections.release()
    return is_in_charge


def try_to_run(feed: Feed, causes: Collection[Cause] = tuple(Cause)) -> bool:
    return _try(feed, partial(run, feed, causes))


def start(feed: Feed, wait: float = 0) -> bool:
    """`run` on threads, and wait only so long for them. Returns whether they may have done work."""
    if connection.in_atomic_block:
        # Another thread would not see this transaction's writes, as in a TestCase.
        return try_to_run(feed, retries.QUICK)
    if time.monotonic() < _paused_until.get(feed.name, 0):
        return False
    if thread := _start(feed, "start", partial(_start_jobs, feed)):
        thread.join(wait)
    return bool(thread)


def _check_in(feed: Feed) -> bool:
    if (
        (head := heads.read(feed))
        and head.yield_at is None
        and deploys.is_in_charge(feed, head.code)
    ):
        return True
    with backend.transactions.short(numbering.TIMEOUT):
        return bool(heads.lock(feed) and deploys.check_in(feed))


def _start_jobs(feed: Feed) -> None:
    """Each cause is retried on its own thread, so that long tries do not delay short ones."""
    try:
        if not _check_in(feed):
            return
        if Rewrite.objects.exists():
            _start(feed, "repair", rewrites.repair_noted, REPAIR_SECONDS)
        due = [cause for cause in Cause if retries.due(feed, cause).exists()]
        threads = [_start(feed, cause, partial(run, feed, [cause])) for cause in due]
        backend.connections.release()
        # So that the reader who started them may get their events at once.
        for thread in filter(None, threads):
            thread.join(PAUSE_SECONDS / len(threads))
    finally:
        _paused_until[feed.name] = time.monotonic() + PAUSE_SECONDS


def _start(
    feed: Feed, name: object, job: Callable[[], object], delay: float = 0
) -> threading.Thread | None:
    """None if the feed's job of that name is running already."""

    def call() -> None:
        with in_background(), as_job(Lane.SLOW if name in ("repair", Cause.SLOW) else Lane.USUAL):
            _try(feed, job)

    with _starting:
        if (last := _threads.get((feed.name, name))) and last.is_alive():
            return None
        _threads[feed.name, name] = thread = threading.Timer(delay, call)
        thread.daemon = True
        thread.start()
    return thread


def _try(feed: Feed, job: Callable[[], object]) -> bool:
    """False if the database fails the job. What was due stays due."""
    try:
        return bool(job())
    except Error as error:
        if not sql.lost_race(error):
            _warn(feed.name, error)
        return False


@once_a_minute
def _warn(feed: str, error: Error) -> None:
    logger.error("The retries and repairs of the feed %s have to wait: %s", feed, error)
