"""Lets numbering start its search of the outbox above the rows that it has deleted.

While a backup's snapshot is open, PostgreSQL keeps them, and each batch would step over them all.
A lower id can commit after a higher one, so the mark passes an id only when every transaction
that was open at the time has ended. One that has written a record has a transaction id by then.
"""

import time
from typing import NamedTuple

# Someone may set the outbox's sequence back, so a mark soon gives way to a full search.
TRUSTED_SECONDS = 1.0

# Selected with the head's lock, in the order of `Moment`. SQLite needs no mark.
COLUMNS = {
    "postgresql": """pg_current_xact_id()::text::bigint,
        pg_snapshot_xmin(pg_current_snapshot())::text::bigint,
        EXISTS (SELECT FROM changes_event
            WHERE feed = %(feed)s AND position = %(position)s AND tag = %(tag)s)""",
    "sqlite": "0, 0, false",
}


class Moment(NamedTuple):
    """The start of a batch."""

    xact: int
    oldest_open: int
    # False after a rollback, a failover or a restore that undid the mark's batch.
    holds_mark: bool


class Watermark(NamedTuple):
    # The last event of the batch that left this mark.
    position: int = 0
    tag: int = 0
    # When the outbox was last searched from its start, by the monotonic clock.
    since: float = 0
    # The feed has no row up to this id, and will get none.
    cleared: int = 0
    # The highest id that a batch has read.
    seen: int = 0
    # An id that was read earlier, and a transaction that began after that.
    candidate: tuple[int, int] | None = None

    def trusted(self, now: Moment) -> "Watermark":
        is_recent = time.monotonic() - self.since < TRUSTED_SECONDS
        return self if now.holds_mark and is_recent else Watermark(since=time.monotonic())

    def moved(self, now: Moment, last_id: int, position: int, tag: int) -> "Watermark":
        """After a batch that took every row it could see, and stored an event."""
        cleared, candidate = self.cleared, self.candidate
        if candidate and candidate[1] < now.oldest_open:
            cleared, candidate = candidate[0], None
        candidate = candidate or (self.seen, now.xact)
        return Watermark(position, tag, self.since, cleared, max(self.seen, last_id), candidate)


# By feed. Each mark stands alone, so threads may replace them in any order.
marks: dict[str, Watermark] = {}
