"""Detects a database that a dump or logical replication is still filling."""

from changes.backends.postgresql import tickets, transactions
from changes.utils import catalog_cache, sql
from changes.utils.catalog_cache import cached

# A dump makes its indexes after it has loaded all its rows.
HAS_INDEXES = """to_regclass('event_position') IS NOT NULL
    AND to_regclass('changes_scopeentry_pkey') IS NOT NULL"""
# A foreign key, on an empty table, that exists only between loads. A dump creates foreign keys
# after triggers, in order of name, so this one last. With --clean it drops this one first.
MARKER = '"~changes_loaded"'
LACKS_MARKER = """to_regclass('changes_loaded') IS NOT NULL AND NOT EXISTS (
    SELECT FROM pg_constraint
    WHERE conrelid = (SELECT to_regclass('changes_loaded')) AND contype = 'f')"""
# A logical subscriber's feeds belong to the publisher. Local writes to their tables would conflict.
IS_SUBSCRIBER = """EXISTS (
    SELECT FROM pg_subscription_rel WHERE srrelid = to_regclass('changes_outbox')
        AND (SELECT subenabled FROM pg_subscription WHERE oid = srsubid))"""
WHOLE = f"{HAS_INDEXES} AND NOT ({LACKS_MARKER}) AND NOT {IS_SUBSCRIBER}"
# `WHOLE` goes in a function, which caches its plan: planning would cost a poll more than running.
BODY = f"BEGIN RETURN {WHOLE}; END"
IS_WHOLE = "changes_is_whole()"
IS_CONNECTED = """EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE application_name IN ({})
    AND datid = (SELECT oid FROM pg_database WHERE datname = current_database()))"""


def is_under_way() -> bool:
    return _holds(f"NOT ({WHOLE}) OR " + IS_CONNECTED.format("'pg_restore'"))


def is_subscriber() -> bool:
    return _holds(IS_SUBSCRIBER)


def is_loading() -> bool:
    return _holds(f"{LACKS_MARKER} AND " + IS_CONNECTED.format("'psql', 'pg_restore'"))


def mark_whole() -> None:
    if _is_marked():
        return
    catalog_cache.discard()
    schema = tickets.schema()
    with transactions.short(sql.IDLE_SECONDS):
        tickets.lock_installation()
        if not _is_marked():
            sql.run(f"""DROP TABLE IF EXISTS {schema}.changes_loaded;
                CREATE TABLE {schema}.changes_loaded (id integer PRIMARY KEY
                    CONSTRAINT {MARKER} REFERENCES {schema}.changes_loaded);
                CREATE OR REPLACE FUNCTION {schema}.changes_is_whole() RETURNS boolean
                    LANGUAGE plpgsql STABLE AS $body${BODY}$body$""")


def last_load() -> int | None:
    """The oid of an index that a dump drops first and creates again, so each load changes it."""
    [(oid,)] = sql.run("SELECT to_regclass('event_position')::oid")
    return int(oid or 0)


@cached
def _is_marked() -> bool:
    has_marker = _holds(f"to_regclass('changes_loaded') IS NOT NULL AND NOT ({LACKS_MARKER})")
    return has_marker and tickets.function_body("changes_is_whole") == BODY


def _holds(condition: str) -> bool:
    return bool(sql.run(f"SELECT {condition}")[0][0])
