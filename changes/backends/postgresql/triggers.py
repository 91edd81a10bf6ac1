"""Installs each capture's function, and the triggers that call it."""

import time
from collections.abc import Iterator
from typing import Any

from django.db import connection

from changes.backends.postgresql import tickets
from changes.backends.postgresql.trigger_function import OPTIONS, Function
from changes.capture.tables import Capture, column_of
from changes.utils import catalog_cache
from changes.utils.catalog_cache import cached
from changes.utils.sql import run

OBSTRUCT_ALTER_TABLE = False

# Maps the suffix of each trigger's name to when it fires and its `pg_trigger.tgenabled`.
Layout = dict[str, tuple[str, str]]

# A trigger's table, name suffix and `tgenabled`.
Placed = tuple[str, str, str]

ROWS = "AFTER INSERT OR UPDATE OR DELETE ON {} FOR EACH ROW"
# "A" is ENABLE ALWAYS: it also fires under the session_replication_role that bulk loaders set.
BY_ROW: Layout = {"rows": (ROWS, "A"), "truncate": ("BEFORE TRUNCATE ON {}", "A")}
BY_STATEMENT: Layout = BY_ROW | {
    "insert": ("AFTER INSERT ON {} REFERENCING NEW TABLE new_rows", "O"),
    "update": ("AFTER UPDATE ON {} REFERENCING OLD TABLE old_rows NEW TABLE new_rows", "O"),
    "delete": ("AFTER DELETE ON {} REFERENCING OLD TABLE old_rows", "O"),
    # A logical subscriber fires only row triggers. WHEN keeps this off after ENABLE TRIGGER ALL.
    "rows": (f"{ROWS} WHEN (current_setting('session_replication_role') = 'replica')", "R"),
}
ENABLE = {"A": "ENABLE ALWAYS", "R": "ENABLE REPLICA"}

# A transaction that keeps a table's lock for longer than this is not waited for.
BRIEF_SECONDS = 0.5
LOCK_HOLDERS = """SELECT virtualtransaction FROM pg_locks
    WHERE relation = ANY (%s::text[]::regclass[]) AND granted AND mode != ALL (%s::text[])
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND pid IS DISTINCT FROM pg_backend_pid()"""


@cached
def installed() -> set[str]:
    query = f"SELECT proname FROM pg_proc WHERE pronamespace = {tickets.SCHEMA} AND proname ~ %s"
    return {name for (name,) in run(query, ["^changes_[0-9a-f]{16}$"])}


def drop(name: str) -> None:
    catalog_cache.discard()
    run(f"DROP FUNCTION IF EXISTS {tickets.schema()}.{name} CASCADE")


@cached
def columns(table: str) -> dict[str, Any]:
    """Whether JSON would garble each column, and its type. Empty if there is no such table."""
    rows = run(
        """SELECT attname,
            EXISTS (SELECT FROM pg_cast WHERE castsource IN (type.oid, typelem, typbasetype)
                AND casttarget = 'json'::regtype AND castsource != 'jsonb'::regtype)
                OR typelem IN ('json'::regtype, 'jsonb'::regtype),
            atttypid, atttypmod, attnum
        FROM pg_attribute JOIN pg_class ON attrelid = pg_class.oid
            JOIN pg_type AS type ON atttypid = type.oid
        WHERE attrelid = to_regclass(%s) AND relkind IN ('r', 'p')
            AND attnum > 0 AND NOT attisdropped""",
        [connection.ops.quote_name(table)],
    )
    return {name: rest for name, *rest in rows}


def storage(table: str) -> object:
    return run("SELECT pg_relation_filenode(to_regclass(%s))", [connection.ops.quote_name(table)])


def is_firing(capture: Capture) -> bool:
    found, children = _found(capture), _children(capture)
    if capture.source.append_only:
        # Ignore child tables: only their added rows matter, and `drift` looks for those.
        found, children = {it for it in found if it[0] == _table(capture)}, {}
    layouts = (BY_ROW, _layout(capture, children))
    return any(found == _wanted(capture, layout, children).keys() for layout in layouts)


def can_install() -> bool:
    return "context" in columns("changes_outbox") and tickets.is_installed()


@cached
def is_current(capture: Capture, schema_hash: str) -> bool:
    is_same = tickets.function_body(capture.name) == _body(capture, schema_hash)
    children = _children(capture)
    wanted = _wanted(capture, _layout(capture, children), children)
    return is_same and _found(capture) == wanted.keys()


def install(capture: Capture, schema_hash: str) -> None:
    """Install the function and triggers. Only tables whose triggers are wrong get locked."""
    catalog_cache.discard()
    function, children = f"{tickets.schema()}.{capture.name}()", _children(capture)
    wanted, found = _wanted(capture, _layout(capture, children), children), _found(capture)
    if any(table == _table(capture) for table, _, _ in found ^ wanted.keys()):
        drop(capture.name)
        found = set()
    body = _body(capture, schema_hash)
    run(f"CREATE OR REPLACE FUNCTION {function} {OPTIONS} AS {tickets.dollar_quoted(body)}")
    if found == wanted.keys():
        return
    tickets.revoke_from_public()
    # Run deferred checks now: a table with pending foreign key checks cannot be altered.
    run("SET CONSTRAINTS ALL IMMEDIATE")
    for table, suffix, _ in found - wanted.keys():
        run(f"DROP TRIGGER {_trigger(capture, suffix)} ON {table}")
    for (table, suffix, enabled), event in wanted.items():
        if (table, suffix, enabled) not in found:
            trigger = _trigger(capture, suffix)
            run(f"CREATE TRIGGER {trigger} {event.format(table)} EXECUTE FUNCTION {function}")
            if enabled in ENABLE:
                run(f"ALTER TABLE {table} {ENABLE[enabled]} TRIGGER {trigger}")
    run("SET CONSTRAINTS ALL DEFERRED")


def would_stall(capture: Capture) -> bool:
    children = _children(capture)
    wanted, found = _wanted(capture, _layout(capture, children), children), _found(capture)
    tables = sorted({table for table, _, _ in found ^ wanted.keys()})
    # DROP TRIGGER waits for readers too, and CREATE TRIGGER only for writers.
    harmless = [] if found else ["AccessShareLock", "RowShareLock"]
    holders = set(run(LOCK_HOLDERS, [tables, harmless]))
    deadline = time.monotonic() + BRIEF_SECONDS
    while holders and time.monotonic() < deadline:
        time.sleep(0.05)
        holders &= set(run(LOCK_HOLDERS, [tables, harmless]))
    return bool(holders)


def faults() -> Iterator[str]:
    if columns("changes_ticket") and not tickets.is_installed():
        yield "The trigger on changes_ticket is missing or disabled, so events may be out of order."


def _trigger(capture: Capture, suffix: str) -> str:
    # Triggers fire in order of name, so the "0_" lets ours see a write first.
    return f'"0_{capture.name}_{suffix}"'


@cached
def _table(capture: Capture) -> str:
    """The table's name as regclass spells it, to match the other queries here."""
    query = "SELECT to_regclass(%s)::text"
    return str(run(query, [connection.ops.quote_name(capture.table)])[0][0])


@cached
def _children(capture: Capture) -> dict[str, Layout]:
    """The triggers wanted on each child table. Unlike partitions, children inherit none."""
    rows = run(
        """WITH RECURSIVE tree (oid) AS (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = to_regclass(%s)
            UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid
        ) SELECT oid::regclass::text, relkind = 'f' FROM tree JOIN pg_class USING (oid)
        WHERE NOT relispartition AND relpersistence != 't' ORDER BY oid""",
        [connection.ops.quote_name(capture.table)],
    )
    # Before PostgreSQL 16, a foreign table can have no trigger for TRUNCATE.
    return {name: {"rows": BY_ROW["rows"]} if is_foreign else BY_ROW for name, is_foreign in rows}


def _wanted(capture: Capture, layout: Layout, children: dict[str, Layout]) -> dict[Placed, str]:
    """The triggers that should exist, each with when it fires."""
    return {
        (table, suffix, enabled): event
        for table, triggers in ({_table(capture): layout} | children).items()
        for suffix, (event, enabled) in triggers.items()
    }


def _found(capture: Capture) -> set[Placed]:
    # A partition's copy of the row trigger counts as the table's, since it can be disabled alone.
    rows = run(
        """SELECT DISTINCT CASE WHEN tgparentid = 0 THEN tgrelid ELSE to_regclass(%s) END
                ::regclass::text, split_part(tgname, '_', 4), tgenabled::text
        FROM pg_trigger WHERE tgfoid = to_regproc(%s)""",
        [connection.ops.quote_name(capture.table), f"{tickets.schema()}.{capture.name}"],
    )
    return set(rows)


def _layout(capture: Capture, children: dict[str, Layout]) -> Layout:
    """Choose statement triggers, which are faster in bulk, unless they could miss or misorder."""
    [obstacles] = run(
        """SELECT
            -- A statement fires the statement triggers of only the table that it names.
            relkind = 'p' OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = it.oid),
            -- Old and new rows are paired by their key, so it must be unique.
            NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = it.oid AND contype = 'p'
                AND NOT condeferrable
                AND conkey <@ ARRAY (SELECT attnum FROM pg_attribute
                    WHERE attrelid = it.oid AND attname = ANY (%(key)s))),
            -- Foreign keys' actions may write a row twice, and are reported together in any order.
            EXISTS (SELECT FROM pg_constraint WHERE conrelid = it.oid AND contype = 'f'
                AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))),
            -- The project's AFTER triggers for each row would have their writes recorded first.
            EXISTS (SELECT FROM pg_trigger WHERE tgrelid = it.oid AND tgtype & 3 = 1
                AND NOT tgisinternal AND tgname !~ '^0_changes_')
        FROM pg_class AS it WHERE oid = %(table)s::regclass""",
        {
            "table": connection.ops.quote_name(capture.table),
            "key": list(map(column_of, capture.key_fields)),
        },
    )
    return BY_ROW if children or any(obstacles) else BY_STATEMENT


def _body(capture: Capture, schema_hash: str) -> str:
    present, virtual = columns(capture.table), _virtual_columns(capture)
    return Function(capture, schema_hash, tickets.schema(), present, virtual).body()


def _virtual_columns(capture: Capture) -> dict[str, list[str]]:
    """Each generated column that is not stored, with the columns that it is made from."""
    rows = run(
        """SELECT attname, ARRAY (
            SELECT base.attname::text FROM pg_attrdef JOIN pg_depend ON objid = pg_attrdef.oid
                JOIN pg_attribute AS base ON (base.attrelid, base.attnum) = (refobjid, refobjsubid)
            WHERE (adrelid, adnum) = (it.attrelid, it.attnum) AND base.attnum != it.attnum
                AND classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass
            ORDER BY 1)
        FROM pg_attribute AS it
        WHERE attrelid = to_regclass(%s) AND attgenerated = 'v' AND NOT attisdropped""",
        [connection.ops.quote_name(capture.table)],
    )
    return dict(rows)
