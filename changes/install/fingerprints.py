"""Reads from the catalog how a watched table or view stands. It locks neither of them."""

from typing import Any, TypedDict

from django.db import connection

from changes.capture import tickets, triggers
from changes.capture.tables import Capture, column_of
from changes.utils.sql import run


class Table(TypedDict):
    """The watched table, or one of its partitions or children."""

    name: str
    # TRUNCATE and a rewrite each give it a new file. Its first has the number of its oid.
    file: int
    # The transactions that attached it, and that last made, enabled or disabled our triggers.
    attached: str | None
    triggers: str | None


class Shape(TypedDict, total=False):
    """What a `Fingerprint` holds."""

    columns: list[Any]
    # By oid.
    tables: dict[str, Table]
    # Differs in a copy of the database, where oids and transaction ids cannot be compared.
    catalog: str
    # Moves when rows may have gone and left no other trace.
    losses: list[Any]
    # For a view: moves when it may show other rows. None if there is no telling.
    view: list[Any] | None
    # For a view: when this was stored, by the database's clock.
    at: int


TABLES = """WITH RECURSIVE tree (oid, attached) AS (
        SELECT to_regclass(%s)::oid, NULL::text
        UNION SELECT inhrelid, pg_inherits.xmin::text FROM pg_inherits JOIN tree ON inhparent = oid
        WHERE NOT inhdetachpending
    ) SELECT oid::text, relname, relfilenode::bigint, max(attached),
        (SELECT string_agg(DISTINCT xmin::text, ' ') FROM pg_trigger
            WHERE tgrelid = pg_class.oid AND tgfoid = to_regproc(%s)),
        relkind = 'p' OR max(attached) IS NOT NULL, relpersistence = 'u'
    FROM tree JOIN pg_class USING (oid) WHERE relpersistence != 't'
    GROUP BY tree.oid, pg_class.oid"""
DATABASE = """SELECT (SELECT xmin::text FROM pg_type
        WHERE oid = (SELECT reltype FROM pg_class WHERE oid = 'changes_fingerprint'::regclass)),
    pg_stat_get_tuples_deleted('pg_inherits'::regclass),
    (SELECT extract(epoch FROM stats_reset)::text FROM pg_stat_archiver)"""
# A view's rule depends on what it reads, and a table leads on to its partitions and children.
BEHIND_VIEW = """WITH RECURSIVE behind (oid) AS (
        SELECT to_regclass(%s)::oid
        UNION SELECT next.oid FROM behind JOIN pg_class USING (oid), LATERAL (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = behind.oid
            UNION SELECT refobjid FROM pg_rewrite AS rule JOIN pg_depend ON objid = rule.oid
            WHERE ev_class = behind.oid AND relkind = 'v' AND classid = 'pg_rewrite'::regclass
                AND refclassid = 'pg_class'::regclass
        ) AS next (oid)
    ) SELECT concat_ws(' ', oid, relfilenode, pg_stat_get_tuples_inserted(oid),
            pg_stat_get_tuples_updated(oid), pg_stat_get_tuples_deleted(oid),
            (SELECT max(xmin::text) FROM pg_rewrite WHERE ev_class = behind.oid)),
        -- Nothing counts the writes to a foreign table, and a function may read anything.
        relkind != 'f' AND current_setting('track_counts')::boolean AND NOT EXISTS (
            SELECT FROM pg_rewrite AS rule JOIN pg_depend ON objid = rule.oid
            WHERE ev_class = behind.oid AND relkind = 'v' AND classid = 'pg_rewrite'::regclass
                AND refclassid = 'pg_proc'::regclass)
    FROM behind JOIN pg_class USING (oid) ORDER BY oid"""


def take(capture: Capture) -> Shape | None:
    """None if there is no such table or view."""
    if not (columns := triggers.backend().columns(capture.table)):
        return _of_view(capture)
    forms = [columns.get(column_of(field)) for field in capture.watched]
    if connection.vendor == "sqlite":
        return Shape(columns=forms, tables={}, catalog="", losses=[])
    rows = run(TABLES, [_quoted(capture), f"{tickets.schema()}.{capture.name}"])
    [(catalog, detachments, last_crash)] = run(DATABASE)
    return Shape(
        columns=forms,
        tables={
            oid: Table(name=name, file=file, attached=attached, triggers=ours)
            for oid, name, file, attached, ours, *_ in rows
        },
        catalog=catalog,
        losses=[
            # A partition may have come and gone. The count is the whole database's.
            detachments if any(has_parts for *_, has_parts, _ in rows) else None,
            # A crash empties an unlogged table, and resets the statistics.
            last_crash if any(is_unlogged for *_, is_unlogged in rows) else None,
        ],
    )


def may_hold_unseen_rows(capture: Capture, oid: str) -> bool:
    """For a table that is new or had other triggers. This may wait for a lock on it."""
    # CREATE TABLE … PARTITION OF gives it our trigger before any row. Its columns' entries are
    # then as old as that of ctid, while ATTACH PARTITION updates them all.
    [(answer,)] = run(
        """SELECT CASE WHEN (SELECT bool_and(
                EXISTS (SELECT FROM pg_attribute AS own JOIN pg_attribute AS system USING (attrelid)
                    WHERE attrelid = relid AND own.attinhcount > 0 AND system.attname = 'ctid'
                        AND own.xmin = system.xmin AND own.cmin = system.cmin
                        AND own.xmin = ALL (SELECT xmin FROM pg_trigger
                            WHERE tgrelid = relid AND tgfoid = to_regproc(%(function)s))))
                FROM pg_partition_ancestors(oid) WHERE relispartition
                    AND relid NOT IN (SELECT pg_partition_ancestors(%(table)s::regclass)))
            THEN false ELSE relkind = 'f' OR pg_relation_size(oid) > 0 END
        FROM pg_class WHERE oid = %(oid)s::oid""",
        {"oid": oid, "table": _quoted(capture), "function": f"{tickets.schema()}.{capture.name}"},
    ) or [(True,)]
    return bool(answer)


def _of_view(capture: Capture) -> Shape | None:
    if connection.vendor == "sqlite":
        query = "SELECT 1 FROM sqlite_master WHERE type = 'view' AND name = %s COLLATE NOCASE"
        return Shape(view=None) if run(query, [capture.table.strip('"')]) else None
    if not (rows := run(BEHIND_VIEW, [_quoted(capture)])):
        return None
    is_counted = all(counted for _, counted in rows)
    return Shape(view=[counts for counts, _ in rows] if is_counted else None)


def _quoted(capture: Capture) -> str:
    return str(connection.ops.quote_name(capture.table))
