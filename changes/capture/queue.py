"""Reads a feed's outbox rows in commit order.

Rows with no ticket come first, by id: all rows on SQLite, and on PostgreSQL those that a backup or
an earlier release left.
"""

from dataclasses import dataclass
from typing import Any

from django.db import connection
from django.db.models import F, QuerySet, Value, Window
from django.db.models.expressions import RawSQL
from django.db.models.functions import RowNumber

from changes.capture import watermark
from changes.capture.outbox import BATCH_BYTES, FIELDS, Write
from changes.utils import sql

SQLITE_ROWS = "FROM changes_outbox WHERE feed = %(feed)s AND ticket = 0 ORDER BY id"
# For a query of changes_head.
HAS_BACKLOG = {
    "postgresql": f"{watermark.LAST_TICKET} IS NOT NULL",
    "sqlite": f"EXISTS (SELECT 1 {SQLITE_ROWS})",
}
NEXT_WRITES = {
    "postgresql": f"""SELECT * FROM changes_next_writes(%(feed)s,
        (SELECT {watermark.CLEARED} FROM changes_head WHERE feed = %(feed)s),
        %(most)s, %(bytes)s)""",
    "sqlite": f"SELECT 0, {FIELDS['sqlite']} {SQLITE_ROWS} LIMIT %(most)s",
}


@dataclass(frozen=True, slots=True)
class Batch:
    """A feed's next writes, in commit order."""

    writes: list[Write]
    # By commit order, how many of the writes lie up to the end of each ticket.
    tickets: dict[int, int]
    # More may follow, also under the last ticket.
    is_cut: bool

    def split_tickets(self, done: int) -> tuple[list[int], int | None]:
        """Once so many writes are done: the tickets that are finished, and the first that isn't."""
        orders = list(self.tickets)
        whole = orders[:-1] if self.is_cut else orders
        finished = [order for order in whole if self.tickets[order] <= done]
        # Order 0 stands for the rows that have no ticket.
        return [order for order in finished if order], next(iter(orders[len(finished) :]), None)


def next_batch(feed: str, most: int) -> Batch:
    statement = NEXT_WRITES[connection.vendor]
    writes, tickets, count, size_read = list[Write](), dict[int, int](), 0, 0
    with connection.cursor() as cursor:
        cursor.execute(statement, {"feed": feed, "most": most, "bytes": BATCH_BYTES})
        for count, (commit_order, *row) in enumerate(cursor, 1):  # noqa: B007
            # A ticket outlives its rows if a batch ended just there, or they were flushed.
            if row[0] is not None:
                writes.append(write := Write._make(row))
                size_read += write.size
            tickets[commit_order] = len(writes)
            if size_read >= BATCH_BYTES:
                break
    # PostgreSQL cut the batch by bytes, but len() counts characters, of up to four bytes each.
    return Batch(writes, tickets, count == most or size_read * 4 >= BATCH_BYTES)


def recover_stranded(feed: str) -> bool:
    """Queue the rows that no search would find, because their tickets or the sequence were lost.

    Returns whether there were any. Their commit order is unknown. For PostgreSQL only.
    """
    return bool(
        sql.run(
            f"""WITH stranded AS (
                UPDATE changes_outbox SET ticket = 0 WHERE feed = %(feed)s AND ticket > 0
                    AND NOT (SELECT {HAS_BACKLOG["postgresql"]} FROM changes_head
                        WHERE feed = %(feed)s)
                RETURNING id
            ) SELECT 1 FROM stranded LIMIT 1""",
            {"feed": feed},
        )
    )


def portable(rows: QuerySet[Any]) -> QuerySet[Any, Any]:
    """The values of outbox rows, of any release, as either kind of database can number them.

    Only its own kind can read an image. Without one, the stored row is described.
    """
    fields = rows.model._meta.concrete_fields
    blanks = {"old_image": "", "new_image": "", "stamp": "", "ticket": 0}
    columns: list[Any] = [
        Value(blanks[f.column]) if f.column in blanks else F(f.attname) for f in fields
    ]
    if rows.db == connection.alias and connection.vendor == "postgresql" and _has_tickets(fields):
        # There is no index on a ticket's id, so look it up in an object that is built once.
        order = """((SELECT jsonb_object_agg(id, commit_order) FROM changes_ticket)
            ->> ticket::text)::bigint"""
        columns[0] = Window(RowNumber(), order_by=[RawSQL(order, ()).asc(nulls_first=True), "id"])
    return rows.values_list(*columns)


def _has_tickets(fields: Any) -> bool:
    return any(field.column == "ticket" for field in fields)
