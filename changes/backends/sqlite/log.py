from datetime import datetime
from functools import cache
from typing import Any

from django.conf import settings
from django.db import connection

from changes.backends.base import DESCRIPTION_COLUMNS, HOLD_COLUMNS, Append
from changes.backends.page_query import Arguments, PageKind, PageQuery
from changes.backends.sqlite import dialect, transactions
from changes.capture.outbox import has_all
from changes.utils.sql import run

DESCRIPTIONS = f"""SELECT row_id, {DESCRIPTION_COLUMNS} FROM changes_description
    WHERE feed = %s AND source = %s AND row_id {dialect.AMONG}"""

# It changes no row unless the head is as expected.
ADVANCE_HEAD = """
    UPDATE changes_head SET revision = %s, position = %s, tag = %s, extras_after = %s,
        slow_seconds = %s
    WHERE feed = %s AND (revision, position, reserved, code, snapshot) = (%s, %s, %s, %s, %s)"""
AMONG_IDS = "id IN (SELECT value FROM json_each(%s))"
REMOVE_WRITES = f"DELETE FROM changes_outbox WHERE {AMONG_IDS}"
# In order, the statement for each row of an `Append`'s list. {feed} is the feed's name.
ROW_STATEMENTS = {
    "events": """INSERT INTO changes_event (feed, position, tag, committed_at, record_type, uid,
            type, audience, occurred_at, record_id, subject, scope_keys, payload, scoped_only,
            stays_in, change, xact, context_at)
        VALUES ('{feed}', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
    "contexts": "INSERT INTO changes_context (feed, first, last, text) VALUES ('{feed}', ?, ?, ?)",
    "scope_entries": "INSERT INTO changes_scopeentry (key, position) VALUES (?, ?)",
    "old_descriptions": """DELETE FROM changes_description
        WHERE feed = '{feed}' AND source = ? AND row_id = ?""",
    "descriptions": f"""INSERT INTO changes_description
            (feed, source, row_id, {DESCRIPTION_COLUMNS})
        VALUES ('{{feed}}', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
    "old_snapshot_entries": "DELETE FROM changes_snapshotentry WHERE key = ? AND place = ?",
    "snapshot_entries": """INSERT INTO changes_snapshotentry (feed, key, place)
        VALUES ('{feed}', ?, ?)""",
    "superseded": "DELETE FROM changes_outbox WHERE feed = '{feed}' AND held_by = ? AND id < ?",
    "held_writes": "UPDATE changes_outbox SET held_by = ? WHERE id = ?",
    "requests": f"""INSERT INTO changes_outbox (feed, source, link, operation, row_key, new_image,
            held_by, xact, context, written, old_image, stamp, unsure, described)
        VALUES ('{{feed}}', ?, ?, ?, ?, ?, ?, ?, ?, {dialect.CLOCK}, '', '', false, '')""",
    "holds": f"""REPLACE INTO changes_heldrecord (feed, {HOLD_COLUMNS})
        VALUES ('{{feed}}', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
    "rewrites": "REPLACE INTO changes_rewrite (label, token) VALUES (?, ?)",
}
REMOVE_EMPTY_HOLDS = f"""DELETE FROM changes_heldrecord AS it WHERE {AMONG_IDS}
    AND NOT EXISTS (SELECT 1 FROM changes_outbox WHERE feed = it.feed AND held_by = it.id)"""
SCHEDULE_RETRY = """UPDATE changes_head AS it
    SET retry_at = (SELECT min(retry_at) FROM changes_heldrecord WHERE feed = it.feed)
    WHERE feed = %s"""
# Of an event's row.
TIME = 7


class Page(PageQuery):
    JOIN_TEXT = "group_concat"
    STAYS = "EXISTS (SELECT 1 FROM json_each(%(keys)s) WHERE instr(stays_in, value))"

    def merged(self, table: str, column: str, after: str) -> str:
        # There is no lateral join. No scope's rows are needed past where one has a whole page.
        rows = f"{column} FROM {table} WHERE {column} > {after}"
        full = f"SELECT {rows} AND key = value ORDER BY 1 LIMIT 1 OFFSET %(limit)s"
        end = f"SELECT COALESCE(min(({full})), {2**63 - 1}) FROM json_each(%(keys)s)"
        return f"""SELECT DISTINCT {rows} AND {column} <= ({end})
            AND key IN (SELECT value FROM json_each(%(keys)s)) ORDER BY 1 LIMIT %(limit)s"""

    def join(self, table: str, column: str, value: str, alias: str) -> str:
        # Without the plus, SQLite may search for each row by the whole range of values.
        same = f"{alias}.feed = %(feed)s AND {alias}.{column} = +{value}"
        return f"LEFT JOIN {table} AS {alias} ON {same}"


def install() -> None:
    """The statements need nothing."""


def page(arguments: Arguments, kind: PageKind) -> list[Any]:
    return run(_page_statement(kind), arguments._asdict())


@cache
def _page_statement(kind: PageKind) -> str:
    return Page(kind).statement()


def append(it: Append, timeout: float) -> bool:
    # The rows that one statement writes share their time.
    as_stored = cache(_without_zone)
    lists = {name: getattr(it, name) for name in ROW_STATEMENTS}
    lists["events"] = [(*row[:TIME], as_stored(row[TIME]), *row[TIME + 1 :]) for row in it.events]
    with transactions.short(timeout), connection.cursor() as cursor:
        if not has_all(it.writes):
            return False
        if not cursor.execute(ADVANCE_HEAD, [*it.head, it.feed, *it.expected]).rowcount:
            return False
        cursor.execute(REMOVE_WRITES, [str(it.removed)])
        for name, statement in ROW_STATEMENTS.items():
            if lists[name]:
                cursor.executemany(statement.format(feed=it.feed).replace("?", "%s"), lists[name])
        if it.holds:
            cursor.execute(REMOVE_EMPTY_HOLDS, [str([row[0] for row in it.holds])])
            cursor.execute(SCHEDULE_RETRY, [it.feed])
    return True


def _without_zone(time: str) -> str:
    """As Django stores a time in SQLite."""
    zone = connection.timezone if settings.USE_TZ else None
    return str(datetime.fromisoformat(time).astimezone(zone).replace(tzinfo=None))
