"""Takes committed writes from the queue, and stores their events with positions.

Readers, the watcher and commands call it. A writer never does.
"""

import logging
import time
from collections.abc import Sequence

from django.db import Error, OperationalError, connection

from changes import claims
from changes.backends import backend
from changes.capture import outbox
from changes.capture.outbox import Request
from changes.feeds import Feed, Source
from changes.log import driver, heads
from changes.pipeline import batches, deploys, timeouts
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# The most outbox rows in a batch that can store one part while it describes the next.
BATCH = 10_000
# How long background work, and a reader, waits for another process's batch.
TIMEOUT, READER_TIMEOUT = 2.0, 0.05
# Longer than a batch takes. A process that is killed or frozen in one delays its feed by this.
CLAIM = 3 * SECOND
# The first and the longest pause between two looks at a claim.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.002, 0.02


def number(feed: Feed, timeout: float = TIMEOUT) -> bool:
    """Number one batch, waiting only so long for others. Returns whether there may be more."""
    deadline, pause = time.monotonic() + timeout, FIRST_PAUSE_SECONDS
    while True:
        try:
            return _number(feed, max(deadline - time.monotonic(), 0))
        except OperationalError as error:
            if not sql.lost_race(error) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def number_all(feed: Feed, timeout: float = 30) -> None:
    """Number until the queue is empty. That can take long, so never call it in a request."""
    while number(feed, timeout):
        pass


def number_requests(source: Source, requests: Sequence[Request]) -> None:
    if requests:
        outbox.request(source, requests)
        number_all(source.feed)


def try_number(feed: Feed, timeout: float = TIMEOUT) -> bool:
    """`number`, but False if it fails. The writes are safe, and wait for the next try."""
    try:
        return number(feed, timeout)
    except Error as error:
        # It is usual to find another process at work.
        if not (isinstance(error, Claimed) or (timeout <= READER_TIMEOUT and sql.lost_race(error))):
            _warn(feed.name, error)
        return False


class Claimed(sql.LostRace):
    """Another process is numbering the feed."""


def _number(feed: Feed, timeout: float) -> bool:
    name, can_overlap = f"batch {feed.name}", backend.transactions.CAN_OVERLAP
    with backend.transactions.unserialized():
        rows = sql.run(
            f"""SELECT code, EXISTS (
                SELECT 1 FROM changes_claim WHERE name = %(name)s AND {claims.held(CLAIM)}
            ) FROM changes_head WHERE feed = %(feed)s
                AND {backend.load_state.IS_WHOLE} AND {backend.outbox.HAS_BACKLOG}""",
            {"feed": feed.name, "name": name},
        )
    if not rows:
        return False
    [(code, is_claimed)] = rows
    if not deploys.is_in_charge(feed, code):
        _take_over(feed, timeout)
    if not connection.get_autocommit():
        # No other process can number this transaction's own writes.
        backend.outbox.close_ticket(feed.name)
        is_claimed = can_overlap = False
    most = BATCH if can_overlap else min(BATCH, batches.PART)
    if not is_claimed:
        with claims.claimed(name, CLAIM, timeout) as claim:
            if claim:
                return driver.run(
                    feed,
                    lambda: (backend.outbox.next_batch(feed.name, most), None),
                    seconds_each=timeouts.SECONDS,
                    timeout=timeout,
                ).has_more
    raise Claimed("Another process is numbering the feed.")


def _take_over(feed: Feed, timeout: float) -> None:
    with backend.transactions.short(timeout):
        if (head := heads.lock(feed)) and not deploys.is_in_charge(feed, head.code):
            deploys.take_over(feed)


@once_a_minute
def _warn(feed: str, error: Error) -> None:
    logger.error("Events of the feed %s wait to be numbered: %s", feed, error)
