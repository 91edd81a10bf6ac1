"""Locks a feed's head, and gives a batch's events their positions under that lock."""

from collections.abc import Sequence
from typing import NamedTuple

from django.db import connection

from changes.capture import outbox, queue, watermark
from changes.capture.outbox import Write
from changes.feeds import Feed
from changes.log.cursors import new_tags
from changes.models import Audience, Snapshot
from changes.pipeline.appender import append
from changes.pipeline.batches import Result
from changes.recovery import load_state, positions
from changes.utils import sql
from changes.utils.statements import Statements


class LockedHead(NamedTuple):
    position: int
    tag: int
    reserved: int
    migrating_until: int
    snapshot: int
    extras_after: int | None
    code: str
    retry_at: int | None
    dropped_at: int | None
    # Whether every record that readers hold has a latest description.
    knows_all: bool
    clock: int
    watermark: str | None = None
    # The fields of a `Sighting`, on PostgreSQL.
    last_ticket: int = 0
    xact: int = 0
    oldest_open_xact: int = 0

    @property
    def is_filling(self) -> bool:
        return self.snapshot != Snapshot.WHOLE

    @property
    def is_migrating(self) -> bool:
        return self.clock < self.migrating_until


def lock(feed: Feed, *, if_backlog: bool = False) -> LockedHead | None:
    """None if the database is not whole or, with `if_backlog`, if nothing waits to be numbered.

    Without this lock a reader could see a later batch commit first, and skip the earlier.
    """
    vendor = connection.vendor
    rows = sql.run(
        f"""SELECT position, tag, reserved, migrating_until, snapshot, extras_after,
            code, retry_at, dropped_at, sources IS NOT NULL, {sql.CLOCK[vendor]},
            {watermark.COLUMNS if vendor == "postgresql" else "NULL"}
        FROM changes_head WHERE feed = %(feed)s AND {load_state.IS_WHOLE[vendor]}
            AND {queue.HAS_BACKLOG[vendor] if if_backlog else "true"}
        {sql.LOCK_ROW[vendor]}""",
        {"feed": feed.name},
    )
    return LockedHead(*rows[0]) if rows else None


def advance(
    feed: Feed,
    head: LockedHead,
    writes: Sequence[Write],
    result: Result,
    statements: Statements,
    mark: str | None = None,
) -> None:
    """Store what these writes came to, together with the given statements and watermark."""
    above, count = max(head.position, head.reserved), len(result.events)
    allotted = positions.allot(count, above=above, clock=head.clock) if count else ()
    slots = list(zip(allotted, new_tags(count), strict=True))
    append(feed, result, slots, statements)
    kept = result.holds.kept_ids()
    outbox.remove([write for write in writes[: result.done] if write.id not in kept], statements)
    # Write the head even if it has not moved: a REPEATABLE READ transaction that waits for it
    # then fails and retries, instead of numbering the same rows again.
    statements.add(
        "UPDATE changes_head SET position = %s, tag = %s, extras_after = %s, watermark = %s"
        " WHERE feed = %s",
        *(slots[-1] if slots else (head.position, head.tag)),
        *(_extras_after(head, allotted, result), mark, feed.name),
    )
    statements.run()
    result.holds.save(result.done)


def _extras_after(head: LockedHead, allotted: Sequence[int], result: Result) -> int | None:
    """See `Head.extras_after`."""
    plain = head.position if head.extras_after is None else head.extras_after
    for position, (_, event) in zip(reversed(allotted), reversed(result.events), strict=True):
        if event.audience != Audience.EXTRA:
            plain = position
            break
    return None if plain == (allotted[-1] if allotted else head.position) else plain
