"""The one statement that reads a page, and all that decides whether its cursor is good.

PostgreSQL takes longer to plan it than to run it, so there it is in a function, which keeps its
plan. A prepared statement would be lost behind a pooler.
"""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

from django.db import connection

from changes.capture import queue, tickets
from changes.capture.ticket_functions import BY_INDEX
from changes.log import due_work
from changes.recovery import load_state
from changes.utils import sql
from changes.utils.ids import digest

# Which events readers get, given a column serves_test_events from their epoch.
SERVED = "audience = 'public' OR (audience = 'test' AND serves_test_events)"
EXTRA = "audience = 'extra'"
EVENTS = "FROM changes_event WHERE feed = %(feed)s"
# The statement's columns, and their types on PostgreSQL.
COLUMNS = {
    "epoch": "text",
    "head": "bigint",
    "head_tag": "bigint",
    "last": "bigint",
    "floor": "bigint",
    "is_cursor_known": "boolean",
    "is_whole": "boolean",
    "snapshot": "integer",
    "backlog": "boolean",
    "needs_attention": "boolean",
    "serves_test_events": "boolean",
    # Of the page's rows, joined by commas. Null if it has none.
    "places": "text",
    "tags": "text",
    # Joined by line breaks, which compact JSON never holds. A hidden payload is empty, and one that
    # is over `largest` is "#" and its size.
    "payloads": "text",
}


class Arguments(NamedTuple):
    feed: str
    # The cursor's position, tag and place.
    after: int | None
    tag: int | None
    place: int | None
    # The scope's.
    key: str | None
    limit: int
    # The size in bytes of the largest payload to send.
    largest: int
    # The digest of this process's code for the feed.
    code: str
    # In microseconds.
    retention: int | None


# On PostgreSQL. The others are bigint.
ARGUMENT_TYPES = {"feed": "text", "key": "uuid", "code": "text"}


class Shape(NamedTuple):
    """Each has a statement, and so a plan, of its own."""

    expiring: bool
    scoped: bool
    in_snapshot: bool
    extras: bool


SHAPES = [Shape(*flags) for flags in product((False, True), repeat=len(Shape._fields))]


def run(arguments: Arguments, extras: bool) -> tuple[Any, ...] | None:
    """A row of `COLUMNS`, or None if the feed has no head."""
    expiring, in_snapshot = arguments.retention is not None, arguments.place is not None
    shape = Shape(expiring, bool(arguments.key), in_snapshot, extras)
    with sql.unserialized(), connection.cursor() as db:
        if db.db.vendor == "sqlite":
            db.execute(_statement("sqlite", shape), arguments._asdict())
        else:
            db.execute(_call(shape), arguments)
        row: tuple[Any, ...] | None = db.fetchone()
    return row


def install() -> None:
    """For `migrate`. An earlier release's function stays, for its servers that are still up."""
    name, definition = _function()
    if connection.vendor == "postgresql" and not tickets.function_body(name):
        with sql.short_transaction(sql.IDLE_SECONDS):
            tickets.lock_installation()
            sql.run(f"CREATE OR REPLACE FUNCTION {tickets.schema()}.{name}{definition}")


@cache
def _call(shape: Shape) -> str:
    name, _ = _function()
    return f"SELECT * FROM {name}({'%s, ' * len(Arguments._fields)}{SHAPES.index(shape)})"


@cache
def _function() -> tuple[str, str]:
    """Its name, which changes whenever its definition does, and that definition."""
    inputs = [ARGUMENT_TYPES.get(name, "bigint") for name in Arguments._fields]
    outputs = ", ".join(f"out_{name} {type}" for name, type in COLUMNS.items())
    numbered = {name: f"${number}" for number, name in enumerate(Arguments._fields, 1)}
    cases = "\n".join(
        f"WHEN {number} THEN RETURN QUERY {_statement('postgresql', shape) % numbered};"
        for number, shape in enumerate(SHAPES)
    )
    body = tickets.dollar_quoted(f"BEGIN CASE shape {cases} END CASE; END")
    signature = f"({', '.join(inputs)}, shape integer) RETURNS TABLE ({outputs})"
    # A stable function would take its snapshot before its locks. A table that was truncated or
    # rewritten while it waited would then seem empty.
    definition = f"{signature} {BY_INDEX.replace('STABLE', 'VOLATILE')} AS {body}"
    return f"changes_page_{digest(definition)}", definition


@cache
def _statement(vendor: str, shape: Shape) -> str:
    floor = "pruned"
    if shape.expiring:
        floor = f"""COALESCE((
            SELECT position {EVENTS} AND position <= {sql.CLOCK[vendor]} - %(retention)s
            ORDER BY position DESC LIMIT 1), pruned)"""
    last = "position" if shape.extras else "COALESCE(extras_after, position)"
    rows = _descriptions(vendor, shape) if shape.in_snapshot else _events(vendor, shape)
    join = sql.JOIN_TEXT[vendor]
    return f"""
        WITH head AS (
            SELECT position, tag, pruned, pruned_tag, snapshot, {last} AS last, {floor} AS floor,
                token, serves_test_events, {queue.HAS_BACKLOG[vendor]} AS backlog,
                {due_work.IS_DUE[vendor]} AS needs_attention
            FROM changes_head LEFT JOIN (
                SELECT token, serves_test_events FROM changes_epoch WHERE feed IN ('', %(feed)s)
                ORDER BY id DESC LIMIT 1
            ) AS epoch ON true WHERE feed = %(feed)s
        )
        SELECT CAST(token AS text), position, tag, last, floor,
            (SELECT tag {EVENTS} AND {_only("position", "%(after)s")}) = %(tag)s
                OR (pruned = %(after)s AND pruned_tag = %(tag)s),
            {load_state.IS_WHOLE[vendor]}, CAST(snapshot AS integer),
            backlog, needs_attention, serves_test_events, places, tags, payloads
        FROM (
            SELECT {join}(CAST(place AS text), ',') AS places,
                {join}(CAST(tag AS text), ',') AS tags, {join}(payload, '\n') AS payloads
            FROM ({rows}) AS page
        ) AS joined CROSS JOIN head"""


def _events(vendor: str, shape: Shape) -> str:
    served = f"{SERVED} OR {EXTRA}" if shape.extras else SERVED
    after = "COALESCE(%(after)s, (SELECT floor FROM head))"
    if shape.scoped:
        return f"""SELECT entry.position AS place, tag, {_payload(vendor, served)}
            FROM changes_scopeentry AS entry {_join(vendor, "changes_event", "position")}
            WHERE key = %(key)s AND entry.position > {after}
            ORDER BY entry.position LIMIT %(limit)s"""
    payload = _payload(vendor, f"({served}) AND NOT scoped_only")
    # Unlike other hidden rows, extra ones take no room in a page and move no cursor.
    plain = "" if shape.extras else f"AND NOT {EXTRA} AND (SELECT last FROM head) > {after}"
    return f"""SELECT position AS place, tag, {payload} {EVENTS} AND position > {after} {plain}
        ORDER BY position LIMIT %(limit)s"""


def _descriptions(vendor: str, shape: Shape) -> str:
    rows = "changes_description AS entry WHERE feed = %(feed)s"
    if shape.scoped:
        join = _join(vendor, "changes_description", "place")
        rows = f"changes_snapshotentry AS entry {join} WHERE key = %(key)s"
    return f"""SELECT entry.place, 0 AS tag, {_payload(vendor, SERVED)} FROM {rows}
        AND entry.place > %(place)s
        AND entry.place <= COALESCE(%(after)s, (SELECT position FROM head))
        ORDER BY entry.place LIMIT %(limit)s"""


def _payload(vendor: str, served: str) -> str:
    served = served.replace("serves_test_events", "(SELECT serves_test_events FROM head)")
    size = sql.BYTES_OF[vendor].format("payload")
    return f"""CASE WHEN NOT ({served}) THEN ''
        WHEN {size} > %(largest)s THEN '#' || {size} ELSE payload END AS payload"""


def _join(vendor: str, table: str, column: str) -> str:
    """Looks up each entry's row, in a form that leaves the planner no join to get wrong."""
    if vendor == "sqlite":
        # Without the plus, SQLite may search for each row by the entries' whole range.
        same = f"found.feed = %(feed)s AND found.{column} = +entry.{column}"
        return f"CROSS JOIN {table} AS found ON {same}"
    found = f"FROM {table} WHERE feed = %(feed)s AND {_only(column, f'entry.{column}')}"
    return f"CROSS JOIN LATERAL (SELECT * {found}) AS found"


def _only(column: str, value: str) -> str:
    """An ordered range and not `=`, or a plan made for an empty table could use any index."""
    return f"{column} BETWEEN {value} AND {value} ORDER BY {column} LIMIT 1"
