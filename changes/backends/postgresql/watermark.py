"""Lets a search for tickets start above the ones that numbering has deleted.

While an old snapshot is open, as during a backup, PostgreSQL keeps deleted rows, and every poll
would step over them all. A lower ticket can become visible after a higher one, so the watermark
passes a ticket only after the end of every transaction that was open when the ticket was seen.
"""

from typing import NamedTuple

from changes.backends.postgresql.dialect import XACT

# A watermark is valid only if its own transaction wrote the current version of the head row. So it
# is ignored in a copy of the database, whose sequence may be behind, and after numbering inside a
# longer transaction, whose id is too old to show which other transactions were open.
IS_VALID = "changes_head.xmin::text = watermark->>'xmin'"
CLEARED = f"CASE WHEN {IS_VALID} THEN (watermark->>'cleared')::bigint ELSE 0 END"
LAST_TICKET = f"changes_last_ticket(%(feed)s, {CLEARED})"
# The watermark, and the fields of a `Sighting`.
READ = f"""SELECT CASE WHEN {IS_VALID} THEN (watermark - 'xmin')::text END,
    coalesce({LAST_TICKET}, 0), {XACT}, pg_snapshot_xmin(pg_current_snapshot())::text::bigint
    FROM changes_head WHERE feed = %(feed)s"""


class Watermark(NamedTuple):
    """Stored in the feed's head, as JSON, with the `xmin` of the transaction that stored it."""

    # The feed has no ticket up to this commit order, and will get none.
    cleared: int = 0
    # The next `cleared`: a commit order that was seen, and a transaction that began after it.
    candidate: tuple[int, int] | None = None


class Sighting(NamedTuple):
    """The last ticket and the transaction ids, as read just before a batch."""

    last_ticket: int
    xact: int
    oldest_open_xact: int


def advance(mark: Watermark, seen: Sighting, first_left: int | None) -> Watermark:
    """The watermark after a batch. `first_left` is the first ticket that the batch left."""
    settled, candidate = mark.cleared, mark.candidate
    latest = (seen.last_ticket, seen.xact)
    if seen.oldest_open_xact >= seen.xact:
        settled, candidate = latest[0], None
    elif candidate and candidate[1] < seen.oldest_open_xact:
        settled, candidate = candidate[0], latest
    else:
        candidate = candidate or latest
    cleared = settled if first_left is None else min(settled, first_left - 1)
    return Watermark(max(mark.cleared, cleared), candidate)
