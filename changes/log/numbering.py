"""Gives committed events their positions."""

import logging

from django.db import DatabaseError, connection

from changes.log import positions
from changes.models import Event, ScopeEntry
from changes.utils import bulk, sql

logger = logging.getLogger(__name__)

BATCH = 1000
PATIENCE = 2.0


def number(feed: str, patience: float = PATIENCE) -> int:
    """Number every committed event of a feed, and return how many there were."""
    total = 0
    while True:
        with sql.short_transaction(patience):
            count = _number_batch(feed)
        total += count
        if count < BATCH:
            return total


def try_number(feed: str) -> None:
    """The events are safe whatever happens here: the next writer or reader numbers them."""
    try:
        number(feed)
    except DatabaseError as error:
        logger.warning("Events of the feed %s wait to be numbered: %s", feed, error)


def number_leftovers() -> None:
    """Pick up after writers that died between their commit and their numbering."""
    for feed in Event.objects.filter(position=None).values_list("feed", flat=True).distinct():
        try_number(feed)


def _number_batch(feed: str) -> int:
    vendor = connection.vendor
    with connection.cursor() as cursor:
        # Without this lock a reader could see a later batch commit first, and skip the earlier.
        cursor.execute(
            f"SELECT position, reserved, {sql.CLOCK[vendor]} FROM changes_head"
            f" WHERE feed = %s {sql.LOCK_ROW[vendor]}",
            [feed],
        )
        if (head := cursor.fetchone()) is None:
            raise DatabaseError(f"The feed {feed!r} is not installed. Run manage.py migrate.")
        position, reserved, clock = head

        cursor.execute(
            "SELECT id, scope_keys FROM changes_event"
            " WHERE feed = %s AND position IS NULL ORDER BY id LIMIT %s",
            [feed, BATCH],
        )
        if not (events := cursor.fetchall()):
            return 0
        allotted = positions.allot(len(events), above=max(position, reserved), clock=clock)
        numbered = list(zip(events, allotted, strict=True))

        pairs = ", ".join([f"({pk:d}, {at:d})" for (pk, _), at in numbered])
        cursor.execute(
            f"UPDATE changes_event SET position = batch.column2 FROM (VALUES {pairs}) AS batch"
            " WHERE id = batch.column1"
        )
        entries = [(key, at) for (_, keys), at in numbered for key in keys.split()]
        bulk.insert(ScopeEntry._meta.db_table, ("key", "position"), entries)
        cursor.execute(
            "UPDATE changes_head SET position = %s WHERE feed = %s", [allotted[-1], feed]
        )
    return len(events)
