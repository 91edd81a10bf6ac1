"""Work that a feed's head shows to be due, and that whoever reads the head sets off.

That is a retry of held records, or settling which code is in charge. So neither needs `upkeep`.
"""

import logging
import threading
import time

from django.db import Error, connection, connections

from changes.feeds import Feed
from changes.log import heads, numbering, retrying
from changes.pipeline import deploys, holds
from changes.utils import sql
from changes.utils.rarely import rarely

logger = logging.getLogger(__name__)

# For a query of changes_head, given this process's `code`.
IS_DUE = {
    vendor: f"""(code NOT IN ('', %(code)s) OR yield_at IS NOT NULL OR
        COALESCE(retry_at - {clock} NOT BETWEEN 1 AND {2 * holds.LONGEST_DELAY}, false))"""
    for vendor, clock in sql.CLOCK.items()
}
# After a failure, or while other code is in charge.
PAUSE_SECONDS = 1.0

_threads: dict[str, threading.Thread] = {}
_paused_until: dict[str, float] = {}
_starting = threading.Lock()


def attend(feed: Feed, *, with_slow: bool = True) -> bool:
    """Do what is due, however long it takes. Returns whether this code is in charge."""
    with sql.short_transaction(numbering.TIMEOUT):
        if not (heads.lock(feed) and deploys.check_in(feed)):
            return False
    retrying.retry_due(feed, with_slow=with_slow)
    return True


def start(feed: Feed, wait: float = 0) -> bool:
    """`attend` on a thread, and wait only so long for it. False if one was at it already."""
    if connection.in_atomic_block:
        # Another thread would not see this transaction's writes, as in a TestCase.
        return _try(feed, with_slow=False)
    with _starting:
        is_running = feed.name in _threads and _threads[feed.name].is_alive()
        if is_running or time.monotonic() < _paused_until.get(feed.name, 0):
            return False
        _threads[feed.name] = thread = threading.Thread(target=_run, args=[feed], daemon=True)
        thread.start()
    thread.join(wait)
    return True


def _run(feed: Feed) -> None:
    try:
        if not _try(feed, with_slow=True):
            _paused_until[feed.name] = time.monotonic() + PAUSE_SECONDS
    finally:
        connections.close_all()


def _try(feed: Feed, *, with_slow: bool) -> bool:
    try:
        return attend(feed, with_slow=with_slow)
    except Error as error:
        if not sql.lost_race(error):
            _warn(feed.name, error)
        return False


@rarely
def _warn(feed: str, error: Error) -> None:
    logger.error("The feed %s cannot retry its held records just now: %s", feed, error)
