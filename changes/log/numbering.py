"""Takes committed writes from the outbox, and stores their events with positions."""

import logging
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db import DatabaseError, Error, OperationalError, connection
from django.dispatch import receiver

from changes.feeds import Feed, registry
from changes.log.cursors import new_tag
from changes.models import Audience, Event, ScopeEntry, Snapshot
from changes.recovery import epochs, positions
from changes.tracking import hints, outbox, watermark
from changes.tracking.batches import Batch, describe_ahead
from changes.tracking.captures import reads_stored
from changes.tracking.describing import Described, Draft
from changes.tracking.watermark import Moment, Watermark
from changes.utils import sql
from changes.utils.statements import Statements
from changes.utils.turns import Turns

logger = logging.getLogger(__name__)

# The share of a backlog that one writer or reader takes on: so many rows, or so many seconds.
BATCH = 1000
SECONDS = 0.5
# How long a writer, and a reader, waits for the head.
PATIENCE, READER_PATIENCE = 2.0, 0.05

# By feed. One batch serves all the writers of a process that have committed meanwhile.
_turns: dict[str, Turns[Feed, None]] = {}


def number(
    feed: Feed, patience: float = PATIENCE, ahead: dict[int, Described] | None = None
) -> bool:
    """Number one batch, waiting only so long for the head. Returns whether there may be more."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return _number(feed, deadline - time.monotonic(), ahead or {})
        except OperationalError as error:
            if not sql.lost_race(error) or time.monotonic() > deadline:
                raise


def _number(feed: Feed, patience: float, ahead: dict[int, Described]) -> bool:
    # Read at two moments, a record's old scope could get its new related rows.
    one_snapshot = any(map(reads_stored, feed.sources))
    mark, vendor = watermark.marks.get(feed.name, Watermark()), connection.vendor
    with sql.short_transaction(patience, one_snapshot=one_snapshot):
        # Without this lock a reader could see a later batch commit first, and skip the earlier.
        locked = sql.run(
            f"SELECT position, tag, reserved, {sql.CLOCK[vendor]}, migrating_until,"
            f" sources IS NOT NULL, snapshot, extras_after, {watermark.COLUMNS[vendor]}"
            f" FROM changes_head WHERE feed = %(feed)s AND {outbox.HAS_ROWS}"
            f" {sql.LOCK_ROW[vendor]}",
            {"feed": feed.name, "position": mark.position, "tag": mark.tag},
        )
        if not locked:
            return False
        position, tag, reserved, clock, migrating_until, knows_all, snapshot, extras = locked[0][:8]
        mark = mark.trusted(now := Moment(*locked[0][8:]))
        writes, more = outbox.oldest(feed.name, BATCH, mark.cleared)
        # No other process has taken the rows, so they lie below the mark.
        if mark.cleared and position == mark.position and not writes:
            mark, (writes, more) = Watermark(), outbox.oldest(feed.name, BATCH)
        if not writes:
            return False
        if snapshot and not feed.snapshot:
            raise DatabaseError(
                "The feed has a snapshot, which this code would not keep. Restart with the code "
                "that does, or run manage.py migrate to drop it."
            )
        batch, statements = Batch(feed, writes), Statements()
        batch.describe(ahead, SECONDS, knows_all=knows_all, is_filling=snapshot != Snapshot.WHOLE)
        if batch.failures:
            _tell_readers_to_resync(feed, batch.failures, clock < migrating_until)
        allotted = range(0)
        if batch.events:
            above = max(position, reserved)
            allotted = positions.allot(len(batch.events), above=above, clock=clock)
            extras = _extras_after(position if extras is None else extras, allotted, batch.events)
            position, tag = _store(feed, allotted, batch.events, statements)
        batch.save(statements, allotted)
        # Write the head even if it has not moved: a REPEATABLE READ transaction that waits for it
        # then fails and retries, instead of numbering the same rows again.
        move = "UPDATE changes_head SET position = %s, tag = %s, extras_after = %s WHERE feed = %s"
        statements.add(move, position, tag, extras, feed.name)
        statements.run()
    more |= batch.unfinished
    # The mark needs a new transaction's id, and a caller's own transaction may be old.
    if batch.events and not more and connection.get_autocommit():
        watermark.marks[feed.name] = mark.moved(now, writes[-1].id, position, tag)
    return more


def number_aside(feed: Feed, patience: float = PATIENCE) -> bool:
    """`number` for loops. On SQLite it leaves the write lock free between batches."""
    if connection.vendor != "sqlite":
        return number(feed, patience)
    # The head's lock is the whole database's, so describe what can be before taking it.
    ahead = describe_ahead(feed, outbox.oldest(feed.name, BATCH)[0], SECONDS)
    if (more := number(feed, patience, ahead)) and not ahead:
        time.sleep(0.02)
    return more


def number_all(feed: Feed, patience: float = 30) -> None:
    """Number until the outbox is empty. That can take long, so never call it in a request."""
    while number_aside(feed, patience):
        pass


def try_number(feed: Feed, patience: float = PATIENCE) -> None:
    """The writes are safe whatever happens here: the next writer or reader numbers them."""
    try:
        number(feed, patience)
    except Error as error:
        logger.warning("Events of the feed %s wait to be numbered: %s", feed.name, error)


@receiver(hints.committed)
def _after_commit(feed: str, **kwargs: Any) -> None:
    if feed in registry:
        with suppress(TimeoutError):
            _turns.setdefault(feed, Turns(_number_for_all)).run(registry[feed], PATIENCE)


def _number_for_all(feeds: list[Feed]) -> list[None]:
    try_number(feeds[0])
    return [None] * len(feeds)


def _tell_readers_to_resync(
    feed: Feed, failures: list[tuple[str, Exception]], migrating: bool
) -> None:
    record, error = failures[0]
    others = f" and {len(failures) - 1} more" if failures[1:] else ""
    reason = f"{record}{others} could not be described: {ascii(error)[:300]}"
    if migrating:
        raise DatabaseError(f"{reason}. It waits until manage.py migrate has finished.")
    logger.error("The feed %s starts a new epoch. %s", feed.name, reason, exc_info=error)
    epochs.rotate(by=epochs.SERVER, reason=reason, feed=feed.name)


def _extras_after(plain: int, allotted: range, events: list[tuple[str, Draft]]) -> int | None:
    """`plain` is the position of the last earlier event that is not an extra one."""
    for position, (_, event) in zip(allotted, events, strict=True):
        plain = plain if event.audience == Audience.EXTRA else position
    return None if plain == allotted[-1] else plain


def _store(
    feed: Feed, allotted: range, events: list[tuple[str, Draft]], statements: Statements
) -> tuple[int, int]:
    """Returns the position and tag of the last."""
    on_sqlite, rows, entries = connection.vendor == "sqlite", [], []
    for position, (label, event) in zip(allotted, events, strict=True):
        rows.append(
            (position, new_tag(), feed.name, label, *(_for_sqlite(event) if on_sqlite else event))
        )
        entries += [(key, position) for key in event.scope_keys.split()]
    columns = ("position", "tag", "feed", "record_type", *Draft._fields)
    statements.insert(Event._meta.db_table, columns, rows)
    statements.insert(ScopeEntry._meta.db_table, ("key", "position"), entries)
    return rows[-1][:2]


def _for_sqlite(event: Draft) -> Draft:
    """It keeps a time without its zone."""
    zone = connection.timezone if settings.USE_TZ else None
    at = datetime.fromisoformat(event.occurred_at).astimezone(zone).replace(tzinfo=None)
    return event._replace(occurred_at=str(at))
