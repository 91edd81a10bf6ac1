"""Takes committed writes from the queue, and stores their events with positions.

Readers, the watcher and commands call it. A writer never does.
"""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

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


class Backlog(NamedTuple):
    """What the head of a feed with queued writes shows."""

    revision: int
    code: str
    is_claimed: bool


class Claimed(sql.LostRace):
    def __str__(self) -> str:
        return "Another process is numbering the feed."


def number(feed: Feed, timeout: float = TIMEOUT) -> bool:
    """Number one batch, waiting only so long for others. Returns whether there may be more."""
    started, pause, revisions = time.monotonic(), FIRST_PAUSE_SECONDS, set[int]()
    while backlog := _look(feed):
        waited = time.monotonic() - started
        revisions.add(backlog.revision)
        # Another process is working the backlog off, and may keep the claim for all of it.
        if len(revisions) > 1 and backlog.is_claimed and waited > READER_TIMEOUT:
            return True
        try:
            return _number(feed, backlog, max(timeout - waited, 0))
        except OperationalError as error:
            if not sql.lost_race(error) or time.monotonic() - started > timeout:
                raise
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
    return False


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


def _look(feed: Feed) -> Backlog | None:
    """None if there is nothing to number, or the database is being restored."""
    with backend.transactions.unserialized():
        rows = sql.run(
            f"""SELECT revision, code, EXISTS (
                SELECT 1 FROM changes_claim WHERE name = %(claim)s AND {claims.held(CLAIM)}
            ) FROM changes_head WHERE feed = %(feed)s
                AND {backend.load_state.IS_WHOLE} AND {backend.outbox.HAS_BACKLOG}""",
            {"feed": feed.name, "claim": f"batch {feed.name}"},
        )
    return Backlog._make(rows[0]) if rows else None


def _number(feed: Feed, backlog: Backlog, timeout: float) -> bool:
    if not deploys.is_in_charge(feed, backlog.code):
        with backend.transactions.short(timeout):
            if (head := heads.lock(feed)) and not deploys.is_in_charge(feed, head.code):
                deploys.take_over(feed)
    if not connection.get_autocommit():
        # No other process can number this transaction's own writes.
        backend.outbox.close_ticket(feed.name)
    elif backlog.is_claimed:
        raise Claimed
    most = BATCH if driver.can_overlap() else min(BATCH, batches.PART)
    with claims.claimed(f"batch {feed.name}", CLAIM, timeout) as claim:
        if not claim:
            raise Claimed
        read = partial(backend.outbox.next_batch, feed.name, most)
        return driver.run(feed, read, seconds_each=timeouts.SECONDS, timeout=timeout).has_more


@once_a_minute
def _warn(feed: str, error: Error) -> None:
    logger.error("Events of the feed %s wait to be numbered: %s", feed, error)
