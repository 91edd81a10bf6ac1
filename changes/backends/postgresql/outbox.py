"""Reads a feed's outbox rows in the order of their tickets.

Rows with no ticket come first, by id. A backup or an earlier release leaves such rows.
"""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import orjson
from django.db.models import Window
from django.db.models.expressions import RawSQL
from django.db.models.functions import RowNumber

from changes.backends.postgresql import (
    sequences,
    ticket_functions,
    tickets,
    transactions,
    watermark,
)
from changes.backends.postgresql.watermark import Sighting, Watermark
from changes.capture.outbox import BATCH_BYTES, Batch, Write
from changes.feeds import registry
from changes.models import Head, Rewrite
from changes.utils.sql import IDLE_SECONDS, literal, run, run_uncounted

logger = logging.getLogger(__name__)

FIELDS = ", ".join(ticket_functions.WRITE_COLUMNS)
HAS_BACKLOG = f"{watermark.LAST_TICKET} IS NOT NULL"
NEXT_WRITES = "SELECT * FROM changes_next_writes(%s, %s, %s, %s)"
SCHEMAS = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = 'changes_outbox'"
_SETTING = ticket_functions.SETTING.format(feed="%(feed)s")
CLOSE_TICKET = f"""
    UPDATE changes_ticket SET commit_order = nextval('changes_commit_order'), queued = NULL
    WHERE feed = %(feed)s AND id = nullif(current_setting({_SETTING}, true), '')::bigint
    RETURNING set_config({_SETTING}, '', true)"""
# There is no index on a ticket's id, so this looks it up in an object that is built once.
COMMIT_ORDER = """((SELECT jsonb_object_agg(id, commit_order) FROM changes_ticket)
    ->> ticket::text)::bigint"""
# Queues the rows that no search would find, because their tickets or the sequence were lost.
RECOVER_STRANDED = f"""
    WITH stranded AS (
        UPDATE changes_outbox SET ticket = 0 WHERE held_by = 0 AND ticket > 0 AND feed = ANY (
            ARRAY (SELECT feed FROM changes_head
            WHERE feed = ANY (%s) AND NOT {HAS_BACKLOG % {"feed": "feed"}}))
        RETURNING feed
    ) SELECT DISTINCT feed FROM stranded"""


@dataclass(frozen=True)
class TicketBatch(Batch):
    # By commit order, how many of the writes lie up to the end of each ticket.
    tickets: dict[int, int]
    mark: Watermark
    seen: Sighting

    def progress(self, span: range) -> tuple[list[int], Watermark]:
        """The tickets that end in this span of the writes, and the watermark after them."""
        orders = list(self.tickets)
        # More rows may follow under the last ticket.
        whole = orders[:-1] if self.is_cut else orders
        finished = [order for order in whole if self.tickets[order] <= span.stop]
        first_left = next(iter(orders[len(finished) :]), None)
        ended = [order for order in finished if order and self.tickets[order] >= span.start]
        return ended, watermark.advance(self.mark, self.seen, first_left)


def table() -> str:
    return f"{_schema()}changes_outbox"


def ticket(feed: str) -> str:
    return f"(SELECT {_schema()}changes_take_ticket({literal(feed)}))"


@cache
def _schema() -> str:
    """The outbox's schema and a dot, for a writer whose search_path may leave that out.

    Empty if several schemas have an outbox, since only the search_path can choose then.
    """
    schemas = run_uncounted(SCHEMAS)
    return f"{schemas[0][0]}.".replace("%", "%%") if len(schemas) == 1 else ""


def next_batch(feed: str, most: int) -> Batch:
    [(stored, *seen)] = run(watermark.READ, {"feed": feed})
    mark = Watermark(**orjson.loads(stored or "{}"))
    rows = run(NEXT_WRITES, [feed, mark.cleared, most, BATCH_BYTES])
    writes, ends, times = list[Write](), dict[int, int](), dict[int, int]()
    for row in rows:
        # A ticket outlives its rows if a batch ended just there, or they were flushed.
        if row[3] is not None:
            writes.append(write := Write._make(row[3:]))
            if row[1]:
                times[write.ticket] = row[1]
        ends[row[0]] = len(writes)
    is_cut = bool(rows) and (len(rows) == most or rows[-1][2] >= BATCH_BYTES)
    return TicketBatch(writes, is_cut, ends, mark, Sighting(*seen), commit_times=times)


def close_ticket(feed: str) -> None:
    run(CLOSE_TICKET, {"feed": feed})


def in_commit_order() -> Any:
    return Window(RowNumber(), order_by=[RawSQL(COMMIT_ORDER, ()).asc(nulls_first=True), "id"])


def mend_order() -> None:
    with transactions.short(IDLE_SECONDS):
        were_missing = tickets.install()
        stranded = run(RECOVER_STRANDED, [list(registry)])
        for feed in registry.values():
            if (feed.name,) in stranded or were_missing:
                logger.error("The feed %s had writes whose commit order was lost.", feed.name)
                Head.objects.filter(feed=feed.name).update(watermark=None)
                for source in feed.sources:
                    Rewrite.note(source.label, feed.name)
    sequences.catch_up()
