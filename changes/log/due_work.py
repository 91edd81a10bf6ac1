"""Work that a feed's head shows to be due, and that whoever reads the head starts.

That is a retry of held records, settling which code is in charge, and the repair after a takeover.
So none of them needs `upkeep`.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection

from django.db import Error, connection, connections

from changes.backends import backend
from changes.feeds import Feed
from changes.log import heads, numbering, retries, rewrites
from changes.models import Cause, Rewrite
from changes.pipeline import deploys
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)

# Work that is still due after a run is another thread's or process's, so the next run waits.
PAUSE_SECONDS = 0.25
# A reader's process leaves a repair to `upkeep` for so long.
REPAIR_SECONDS = 12.0

# By job and feed.
_threads: dict[tuple[object, str], threading.Timer] = {}
_paused_until: dict[str, float] = {}
_starting = threading.Lock()


def run(feed: Feed, causes: Collection[Cause] = (*retries.QUICK, *retries.SLOW)) -> bool:
    """Do what is due, for up to a minute. Returns whether this code is in charge."""
    deadline = time.monotonic() + retries.PASS_SECONDS
    # Checked between retries too, or earlier code could think that this code had gone.
    while is_in_charge := _check_in(feed):
        if time.monotonic() > deadline or not retries.retry_some(feed, causes):
            break
    return is_in_charge


def try_to_run(feed: Feed, causes: Collection[Cause] = (*retries.QUICK, *retries.SLOW)) -> bool:
    """`run`, but False if it fails. What was due stays due."""
    try:
        return run(feed, causes)
    except Error as error:
        if not sql.lost_race(error):
            _warn(feed.name, error)
        return False


def start(feed: Feed, wait: float = 0) -> bool:
    """`run` on threads, and wait only so long for them. Returns whether they may have done work."""
    if connection.in_atomic_block:
        # Another thread would not see this transaction's writes, as in a TestCase.
        return try_to_run(feed, retries.QUICK)
    if time.monotonic() < _paused_until.get(feed.name, 0) or not (thread := _start(_quick, feed)):
        return False
    thread.join(wait)
    return True


def _check_in(feed: Feed) -> bool:
    if (
        (head := heads.read(feed))
        and head.yield_at is None
        and deploys.is_in_charge(feed, head.code)
    ):
        return True
    with backend.transactions.short(numbering.TIMEOUT):
        return bool(heads.lock(feed) and deploys.check_in(feed))


def _start(job: Callable[[Feed], object], feed: Feed, delay: float = 0) -> threading.Thread | None:
    """None if it is running already."""

    def call() -> None:
        try:
            job(feed)
        except Error as error:
            _warn(feed.name, error)
        finally:
            connections.close_all()

    with _starting:
        if (last := _threads.get((job, feed.name))) and last.is_alive():
            return None
        _threads[job, feed.name] = thread = threading.Timer(delay, call)
        thread.daemon = True
        thread.start()
    return thread


def _quick(feed: Feed) -> None:
    try:
        if try_to_run(feed, retries.QUICK):
            if retries.due(feed, Cause.SLOW).exists():
                _start(_slow, feed)
            if Rewrite.objects.exists():
                _start(_repair, feed, REPAIR_SECONDS)
    finally:
        _paused_until[feed.name] = time.monotonic() + PAUSE_SECONDS


def _slow(feed: Feed) -> None:
    """On a thread of its own, since one call may take as long as many quick retries."""
    try_to_run(feed, retries.SLOW)


def _repair(feed: Feed) -> None:
    rewrites.repair_noted()


@once_a_minute
def _warn(feed: str, error: Error) -> None:
    logger.error("The retries and repairs of the feed %s have to wait: %s", feed, error)
