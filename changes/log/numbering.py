"""Takes committed writes from the outbox, and stores their events with positions.

Readers, the watcher and commands call it. A writer never does.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

import orjson
from django.db import Error, OperationalError, connection

from changes.capture import outbox, queue, tickets, watermark
from changes.capture.outbox import Request, Write
from changes.capture.tables import captures
from changes.capture.watermark import Sighting, Watermark
from changes.feeds import Feed, Source
from changes.log import heads
from changes.log.heads import LockedHead
from changes.pipeline import batches, deploys, holds, timeouts
from changes.pipeline.batches import Result
from changes.pipeline.from_images import Ahead
from changes.pipeline.holds import Holds
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute
from changes.utils.statements import Statements

logger = logging.getLogger(__name__)

# The share of a backlog that one batch takes on: so many rows, or so many seconds.
BATCH = 1000
SECONDS = 0.5
# How long background work, and a reader, waits for the head.
TIMEOUT, READER_TIMEOUT = 2.0, 0.05
# A batch gives way and tries again well before PostgreSQL looks for a deadlock, which might end a
# migration or a restore instead.
LOCK_SECONDS = 0.25


def number(feed: Feed, timeout: float = TIMEOUT) -> bool:
    """Number one batch, waiting only so long for the head. Returns whether there may be more."""
    if connection.vendor == "sqlite":
        return _number_on_sqlite(feed, timeout)
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _number(feed, min(deadline - time.monotonic(), LOCK_SECONDS), {})
        except OperationalError as error:
            if not sql.lost_race(error) or time.monotonic() > deadline:
                raise


def number_all(feed: Feed, timeout: float = 30) -> None:
    """Number until the outbox is empty. That can take long, so never call it in a request."""
    while number(feed, timeout):
        pass


def number_requests(source: Source, requests: Sequence[Request]) -> set[str]:
    """Queue a batch of requests and number all. On an idle feed they skip the outbox.

    Returns the ids of the records that got an event from a request which skipped it.
    """
    if not requests:
        return set()
    try:
        result = _number_unqueued(source, requests)
    except OperationalError as error:
        if not sql.lost_race(error):
            raise
        result = None
    if connection.vendor == "sqlite" and not connection.in_atomic_block:
        time.sleep(sql.SQLITE_PAUSE_SECONDS)
    outbox.request(source, requests[result.done :] if result else requests)
    number_all(source.feed)
    return {event.record_id for _, event in result.events} if result else set()


def try_number(feed: Feed, timeout: float = TIMEOUT) -> bool:
    """`number`, but False if it fails. The writes are safe, and wait for the next try."""
    try:
        return number(feed, timeout)
    except Error as error:
        # With so short a timeout, it is usual to find another process at work.
        if not (timeout <= READER_TIMEOUT and sql.lost_race(error)):
            _warn(feed.name, error)
        return False


@once_a_minute
def _warn(feed: str, error: Error) -> None:
    logger.error("Events of the feed %s wait to be numbered: %s", feed, error)


def _number_on_sqlite(feed: Feed, timeout: float) -> bool:
    """The head's lock stops every writer there, so this describes what it can before taking it."""
    if connection.in_atomic_block:
        return _number(feed, timeout, {})
    if not (writes := queue.next_batch(feed.name, BATCH).writes):
        return False
    ahead = batches.describe_ahead(feed, writes, SECONDS)
    if (has_more := _number(feed, timeout, ahead)) and not ahead:
        # Writers poll for the lock, and would never find it free between two batches.
        time.sleep(sql.SQLITE_PAUSE_SECONDS)
    return has_more


def _number(feed: Feed, timeout: float, ahead: Ahead) -> bool:
    may_have_written = not connection.get_autocommit()
    with _transaction(feed, timeout):
        if not (head := heads.lock(feed, if_backlog=True)):
            return False
        if not deploys.is_in_charge(feed, head.code):
            deploys.take_over(feed)
        if may_have_written:
            tickets.close_own(feed.name)
        batch = queue.next_batch(feed.name, BATCH)
        writes = deploys.without_earlier_descriptions(feed, batch.writes)
        _store(feed, head, batch, result := _describe(feed, head, writes, ahead))
    has_requests = any(part.requests for part in result.sources)
    return batch.is_cut or result.done < len(writes) or has_requests


def _number_unqueued(source: Source, requests: Sequence[Request]) -> Result | None:
    """Do the requests as if they were all that the outbox held. None if they must be queued."""
    feed = source.feed
    with _transaction(feed, LOCK_SECONDS):
        head = heads.lock(feed)
        if not (head and deploys.is_in_charge(feed, head.code)):
            return None
        # Earlier writes must go first.
        if queue.next_batch(feed.name, 1).tickets:
            return None
        result = _describe(feed, head, outbox.as_writes(source, requests, head.clock), {})
        # Only a row of the outbox can be held.
        if result.holds.records:
            return None
        heads.advance(feed, head, [], result, Statements())
        return result


def _transaction(feed: Feed, timeout: float) -> AbstractContextManager[None]:
    # Read at two moments, a record's old scope could get its new related rows.
    one_snapshot = not all(captures(source)[""].is_whole for source in feed.sources)
    return sql.short_transaction(timeout, one_snapshot=one_snapshot)


def _describe(feed: Feed, head: LockedHead, writes: Sequence[Write], ahead: Ahead) -> Result:
    loaded = batches.load_all(feed, writes, ahead, knows_all=head.knows_all)
    held = holds.stored(feed, batches.writes_of(loaded)) if head.retry_at else ()
    draft = batches.describe(
        *(loaded, len(writes), Holds(feed, held, head.clock)),
        seconds=SECONDS,
        seconds_each=timeouts.SECONDS,
        is_filling=head.is_filling,
    )
    return batches.sum_up(draft)


def _store(feed: Feed, head: LockedHead, batch: queue.Batch, result: Result) -> None:
    finished, first_left = batch.split_tickets(result.done)
    tickets.remove(feed.name, finished, statements := Statements())
    mark = None
    if connection.vendor == "postgresql":
        seen = Sighting(head.last_ticket, head.xact, head.oldest_open_xact)
        before = Watermark(**orjson.loads(head.watermark or "{}"))
        mark = orjson.dumps(watermark.advance(before, seen, first_left)._asdict()).decode()
    heads.advance(feed, head, batch.writes, result, statements, mark)
