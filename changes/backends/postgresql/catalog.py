"""Reads the state of a watched table, a view or the database from PostgreSQL's catalog."""

from collections.abc import Hashable, Sequence

import orjson
from django.db import connection

from changes.backends.base import Facts, TableFacts
from changes.backends.postgresql import tickets
from changes.capture.tables import Capture
from changes.utils.catalog_cache import cached
from changes.utils.sql import run

# A row of the catalog has another xmin or ctid after each change. TRUNCATE and VACUUM change a
# table's own row, so of that only some columns count.
VERSION = f"""WITH RECURSIVE tree (oid) AS (
        SELECT to_regclass(name)::oid FROM unnest(string_to_array(%s, chr(31))) AS name
        UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid
    ) SELECT md5(concat(current_database(), current_user, pg_postmaster_start_time(),
        ARRAY (SELECT concat_ws(' ', oid, oid::regclass, relnamespace, relkind, relpersistence,
            row_security_active(oid),
            ARRAY (SELECT (xmin, ctid) FROM pg_attribute WHERE attrelid = it.oid AND attnum > 0),
            ARRAY (SELECT (xmin, ctid) FROM pg_constraint WHERE conrelid = it.oid),
            ARRAY (SELECT (xmin, ctid) FROM pg_inherits WHERE inhrelid = it.oid),
            ARRAY (SELECT (xmin, ctid) FROM pg_trigger WHERE tgrelid = it.oid)
        ) FROM tree JOIN pg_class AS it USING (oid) ORDER BY oid),
        ARRAY (SELECT oid FROM pg_class WHERE relname = 'django_migrations' ORDER BY oid),
        ARRAY (SELECT (xmin, ctid) FROM pg_proc
            WHERE starts_with(proname, 'changes_') AND pronamespace = {tickets.SCHEMA} ORDER BY oid)
    ))"""
# The engine's relations that are not models.
OWN_RELATIONS = ["changes_ticket", "changes_loaded", tickets.ORDER]
# For the nth table and each partition or child: `TableFacts`, and whether it has parts or is
# unlogged. It takes a JSON array with each table's name and trigger function.
TABLES = """WITH RECURSIVE tree (n, function, oid, attached) AS (
        SELECT n - 1, to_regprocedure(pair->>1)::oid, to_regclass(pair->>0)::oid, NULL::text
        FROM json_array_elements(%s) WITH ORDINALITY AS given (pair, n)
        UNION SELECT n, function, inhrelid, pg_inherits.xmin::text
        FROM pg_inherits JOIN tree ON inhparent = oid WHERE NOT inhdetachpending
    ) SELECT n, oid::text, relname, relfilenode::bigint, max(attached),
        (SELECT string_agg(DISTINCT xmin::text, ' ') FROM pg_trigger
            WHERE tgrelid = pg_class.oid AND tgfoid = function),
        relkind = 'p' OR max(attached) IS NOT NULL, relpersistence = 'u'
    FROM tree JOIN pg_class USING (oid) WHERE relpersistence != 't'
    GROUP BY n, function, tree.oid, pg_class.oid"""
DATABASE = """SELECT (SELECT xmin::text FROM pg_type
        WHERE oid = (SELECT reltype FROM pg_class WHERE oid = 'changes_fingerprint'::regclass)),
    pg_stat_get_tuples_deleted('pg_inherits'::regclass),
    (SELECT extract(epoch FROM stats_reset)::text FROM pg_stat_archiver)"""
# The write counts of all that a view reads, found through its rule, with partitions and children.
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
# The table's schema and the engine's differ, and each has its own record of migrations.
IN_TENANT_SCHEMA = f"""SELECT 1 FROM pg_class WHERE relname = 'django_migrations'
    AND relnamespace IN ({tickets.SCHEMA},
        (SELECT relnamespace FROM pg_class WHERE oid = to_regclass(%s)))
    HAVING count(*) = 2"""
# Every role may call the functions of `CLUSTER`, unless an administrator has revoked that.
THIS_DATABASE = """
    SELECT 'changes_epoch'::regclass::oid, oid, current_setting('port'),
        has_function_privilege('pg_control_system()', 'EXECUTE')
        AND has_function_privilege('pg_control_checkpoint()', 'EXECUTE')
        AND has_function_privilege('pg_control_recovery()', 'EXECUTE')
    FROM pg_database WHERE datname = current_database()"""
# Until the first checkpoint after a promotion, only min_recovery_end_timeline is the new timeline.
CLUSTER = """
    SELECT system_identifier, greatest(timeline_id, min_recovery_end_timeline)
    FROM pg_control_system(), pg_control_checkpoint(), pg_control_recovery()"""


def version(tables: Sequence[str]) -> Hashable:
    names = [*map(connection.ops.quote_name, tables), *OWN_RELATIONS]
    return str(run(VERSION, ["\x1f".join(names)])[0][0])


def table_facts(captures: Sequence[Capture]) -> list[Facts]:
    schema = tickets.schema()
    pairs = [(_quoted(it), f"{schema}.{it.name}()") for it in captures]
    rows = run(TABLES, [orjson.dumps(pairs).decode()])
    [(catalog, detachments, last_crash)] = run(DATABASE)
    found = [Facts(tables={}, catalog=catalog, losses=[None, None]) for _ in captures]
    for n, oid, name, file, attached, ours, has_parts, is_unlogged in rows:
        found[n]["tables"][oid] = TableFacts(name=name, file=file, attached=attached, triggers=ours)
        # A partition may have been attached and detached again. The count is database-wide.
        if has_parts:
            found[n]["losses"][0] = detachments
        # A crash empties an unlogged table, and resets the statistics.
        if is_unlogged:
            found[n]["losses"][1] = last_crash
    return found


def may_hold_unseen_rows(capture: Capture, oid: str) -> bool:
    # A table from CREATE TABLE … PARTITION OF had our trigger before any row. Its pg_attribute rows
    # are then as old as ctid's, whereas ATTACH PARTITION updates them all.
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


def view_facts(capture: Capture) -> Facts | None:
    if not (rows := run(BEHIND_VIEW, [_quoted(capture)])):
        return None
    is_counted = all(counted for _, counted in rows)
    return Facts(view=[counts for counts, _ in rows] if is_counted else None)


@cached
def hides_rows(table: str) -> bool:
    query = "SELECT row_security_active(oid) FROM pg_class WHERE oid = to_regclass(%s)"
    return run(query, [connection.ops.quote_name(table)]) == [(True,)]


@cached
def is_in_tenant_schema(table: str) -> bool:
    return bool(run(IN_TENANT_SCHEMA, [connection.ops.quote_name(table)]))


def identity() -> list[object]:
    [(_, oid, port, may_call)] = run(THIS_DATABASE)
    return [oid, port, *(run(CLUSTER)[0] if may_call else ())]


def lineage() -> list[object]:
    [(table, oid, _, may_call)] = run(THIS_DATABASE)
    return [table, oid, *(run(CLUSTER)[0] if may_call else ())]


def _quoted(capture: Capture) -> str:
    return str(connection.ops.quote_name(capture.table))
