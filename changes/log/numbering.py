"""Takes committed writes from the outbox, and stores their events with positions.

Readers, the watcher and commands call it. A writer never does.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import orjson
from django.db import DatabaseError, Error, OperationalError, connection

from changes.capture import outbox, queue, tickets, watermark
from changes.capture.outbox import Write
from changes.capture.tables import captures
from changes.capture.watermark import Sighting, Watermark
from changes.feeds import Feed
from changes.log.cursors import new_tag
from changes.models import Audience, Snapshot
from changes.pipeline import batches
from changes.pipeline.appending import append
from changes.pipeline.batches import Result
from changes.pipeline.describing import Described
from changes.recovery import epochs, positions
from changes.utils import sql
from changes.utils.rarely import rarely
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


class LockedHead(NamedTuple):
    position: int
    tag: int
    reserved: int
    migrating_until: int
    snapshot: int
    extras_after: int | None
    # Whether every record that readers hold has a latest description.
    knows_all: bool
    clock: int
    watermark: str | None = None
    # The fields of a `Sighting`, on PostgreSQL.
    last_ticket: int = 0
    xact: int = 0
    oldest_open_xact: int = 0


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


def try_number(feed: Feed, timeout: float = TIMEOUT) -> bool:
    """`number`, but False if it fails. The writes are safe, and wait for the next try."""
    try:
        return number(feed, timeout)
    except Error as error:
        # With so short a timeout, it is usual to find another process at work.
        if not (timeout <= READER_TIMEOUT and sql.lost_race(error)):
            _warn(feed.name, error)
        return False


@rarely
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
        time.sleep(0.02)
    return has_more


def _number(feed: Feed, timeout: float, ahead: Mapping[Write, Described]) -> bool:
    # Read at two moments, a record's old scope could get its new related rows.
    one_snapshot = not all(captures(source)[""].is_whole for source in feed.sources)
    may_have_written = not connection.get_autocommit()
    with sql.short_transaction(timeout, one_snapshot=one_snapshot):
        if not (head := _lock_head(feed)):
            return False
        if head.snapshot and not feed.snapshot:
            raise DatabaseError(
                "The feed has a snapshot, which this code would not keep. Restart with the code "
                "that does, or run manage.py migrate to drop it."
            )
        if may_have_written:
            tickets.close_own(feed.name)
        batch = queue.next_batch(feed.name, BATCH)
        result = batches.process(
            *(feed, batch.writes, ahead),
            seconds=SECONDS,
            knows_all=head.knows_all,
            is_filling=head.snapshot != Snapshot.WHOLE,
        )
        if result.failures:
            _tell_readers_to_resync(feed, result.failures, head.clock < head.migrating_until)
        _store(feed, head, batch, result)
    has_requests = any(part.requests for part in result.sources)
    return batch.is_cut or result.done < len(batch.writes) or has_requests


def _lock_head(feed: Feed) -> LockedHead | None:
    """None if there is no backlog.

    Without this lock a reader could see a later batch commit first, and skip the earlier.
    """
    vendor = connection.vendor
    rows = sql.run(
        f"""SELECT position, tag, reserved, migrating_until, snapshot, extras_after,
            sources IS NOT NULL, {sql.CLOCK[vendor]},
            {watermark.COLUMNS if vendor == "postgresql" else "NULL"}
        FROM changes_head WHERE feed = %(feed)s AND {queue.HAS_BACKLOG[vendor]}
        {sql.LOCK_ROW[vendor]}""",
        {"feed": feed.name},
    )
    return LockedHead(*rows[0]) if rows else None


def _store(feed: Feed, head: LockedHead, batch: queue.Batch, result: Result) -> None:
    above, count = max(head.position, head.reserved), len(result.events)
    allotted = positions.allot(count, above=above, clock=head.clock) if count else ()
    slots, statements = [(position, new_tag()) for position in allotted], Statements()
    append(feed, result, slots, statements)

    finished, first_left = batch.split_tickets(result.done)
    outbox.remove(batch.writes[: result.done], statements)
    tickets.remove(feed.name, finished, statements)
    mark = None
    if connection.vendor == "postgresql":
        seen = Sighting(head.last_ticket, head.xact, head.oldest_open_xact)
        before = Watermark(**orjson.loads(head.watermark or "{}"))
        mark = orjson.dumps(watermark.advance(before, seen, first_left)._asdict()).decode()
    # Write the head even if it has not moved: a REPEATABLE READ transaction that waits for it
    # then fails and retries, instead of numbering the same rows again.
    statements.add(
        "UPDATE changes_head SET position = %s, tag = %s, extras_after = %s, watermark = %s"
        " WHERE feed = %s",
        *(slots[-1] if slots else (head.position, head.tag)),
        *(_extras_after(head, allotted, result), mark, feed.name),
    )
    statements.run()


def _extras_after(head: LockedHead, allotted: Sequence[int], result: Result) -> int | None:
    """See `Head.extras_after`."""
    plain = head.position if head.extras_after is None else head.extras_after
    for position, (_, event) in zip(allotted, result.events, strict=True):
        plain = plain if event.audience == Audience.EXTRA else position
    return None if plain == (allotted[-1] if allotted else head.position) else plain


def _tell_readers_to_resync(
    feed: Feed, failures: Sequence[tuple[str, Exception]], migrating: bool
) -> None:
    record, error = failures[0]
    others = f" and {len(failures) - 1} more" if failures[1:] else ""
    reason = f"{record}{others} could not be described: {ascii(error)[:300]}"
    if migrating:
        raise DatabaseError(f"{reason}. It waits until manage.py migrate has finished.")
    logger.error("The feed %s starts a new epoch. %s", feed.name, reason, exc_info=error)
    epochs.rotate(by=epochs.SERVER, reason=reason, feed=feed.name)
