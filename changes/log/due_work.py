"""Work that a feed's head shows to be due, and that whoever reads the head sets off.

That is a retry of held records, settling which code is in charge, and the repair after a takeover.
So none of them needs `upkeep`.
"""

import logging
import threading
import time
from collections.abc import Mapping

from django.db import Error, connection, connections

from changes.feeds import Feed
from changes.log import heads, numbering, retries, rewrites
from changes.models import Rewrite
from changes.pipeline import deploys, holds
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)

# For a query of changes_head, given this process's `code`.
IS_DUE = {
    vendor: f"""(code NOT IN ('', %(code)s) OR yield_at IS NOT NULL OR
        COALESCE(retry_at - {clock} NOT BETWEEN 1 AND {2 * holds.LONGEST_DELAY}, false))"""
    for vendor, clock in sql.CLOCK.items()
}
# After a failure, or while other code is in charge.
PAUSE_SECONDS = 1.0
# A reader's process leaves a repair to `upkeep` for so long.
REPAIR_SECONDS = 12.0

_threads: dict[str, threading.Thread] = {}
_repairs: dict[str, threading.Timer] = {}
_paused_until: dict[str, float] = {}
_starting = threading.Lock()


def attend(feed: Feed, *, with_slow: bool = True) -> bool:
    """Do what is due, for up to a minute. Returns whether this code is in charge."""
    deadline = time.monotonic() + retries.PASS_SECONDS
    # Checked between retries too, or earlier code could think that this code had gone.
    while is_in_charge := _check_in(feed):
        if time.monotonic() > deadline or not retries.retry_some(feed, with_slow=with_slow):
            break
    return is_in_charge


def try_attending(feed: Feed, *, with_slow: bool = True) -> bool:
    """`attend`, but False if it fails. What was due stays due."""
    try:
        return attend(feed, with_slow=with_slow)
    except Error as error:
        if not sql.lost_race(error):
            _warn(feed.name, error)
        return False


def start(feed: Feed, wait: float = 0) -> bool:
    """`attend` on a thread, and wait only so long for it. Returns whether it may have done work."""
    if connection.in_atomic_block:
        # Another thread would not see this transaction's writes, as in a TestCase.
        return try_attending(feed, with_slow=False)
    with _starting:
        if _is_running(_threads, feed) or time.monotonic() < _paused_until.get(feed.name, 0):
            return False
        _threads[feed.name] = thread = threading.Thread(target=_run, args=[feed], daemon=True)
        thread.start()
    thread.join(wait)
    return True


def _check_in(feed: Feed) -> bool:
    with sql.short_transaction(numbering.TIMEOUT):
        return bool(heads.lock(feed) and deploys.check_in(feed))


def _is_running(threads: Mapping[str, threading.Thread], feed: Feed) -> bool:
    return feed.name in threads and threads[feed.name].is_alive()


def _run(feed: Feed) -> None:
    try:
        if not try_attending(feed):
            _paused_until[feed.name] = time.monotonic() + PAUSE_SECONDS
        elif Rewrite.objects.exists() and not _is_running(_repairs, feed):
            _repairs[feed.name] = timer = threading.Timer(REPAIR_SECONDS, _repair, [feed])
            timer.daemon = True
            timer.start()
    except Error as error:
        _warn(feed.name, error)
    finally:
        connections.close_all()


def _repair(feed: Feed) -> None:
    try:
        rewrites.repair_noted()
    except Error as error:
        _warn(feed.name, error)
    finally:
        connections.close_all()


@once_a_minute
def _warn(feed: str, error: Error) -> None:
    logger.error("The retries and repairs of the feed %s have to wait: %s", feed, error)
