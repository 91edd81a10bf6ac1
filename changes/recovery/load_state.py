"""Tells a database that is whole from one that a dump or a subscription is still filling."""

from django.db import connection

from changes.capture import tickets
from changes.errors import RetryLater
from changes.utils import sql

# A dump makes its indexes after it has loaded all its rows.
HAS_INDEXES = """to_regclass('event_position') IS NOT NULL
    AND to_regclass('changes_scopeentry_pkey') IS NOT NULL"""
# After its triggers, a dump makes its foreign keys in the order of their names, and with --clean
# it first drops them in reverse. So this key, on an empty table, is there only in between loads.
MARKER = '"~changes_loaded"'
LACKS_MARKER = """to_regclass('changes_loaded') IS NOT NULL AND NOT EXISTS (
    SELECT FROM pg_constraint
    WHERE conrelid = (SELECT to_regclass('changes_loaded')) AND contype = 'f')"""
# Its feeds are the publisher's. Anything that it wrote to their tables would clash with that.
IS_SUBSCRIBER = """EXISTS (
    SELECT FROM pg_subscription_rel WHERE srrelid = to_regclass('changes_outbox')
        AND (SELECT subenabled FROM pg_subscription WHERE oid = srsubid))"""
WHOLE = f"{HAS_INDEXES} AND NOT ({LACKS_MARKER}) AND NOT {IS_SUBSCRIBER}"
# A function keeps its plan, and planning that query would cost each poll more than running it.
BODY = f"BEGIN RETURN {WHOLE}; END"
IS_WHOLE = {"postgresql": "changes_is_whole()", "sqlite": "true"}
IS_CONNECTED = """EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE application_name IN ({})
    AND datid = (SELECT oid FROM pg_database WHERE datname = current_database()))"""


def is_under_way() -> bool:
    """Also while pg_restore works on other tables, or on several at once."""
    return _holds(f"NOT ({WHOLE}) OR " + IS_CONNECTED.format("'pg_restore'"))


def is_subscriber() -> bool:
    """Whether logical replication is filling the engine's own tables."""
    return _holds(IS_SUBSCRIBER)


def is_loading() -> bool:
    """Whether a load has yet to end, as opposed to one that stopped short."""
    return _holds(f"{LACKS_MARKER} AND " + IS_CONNECTED.format("'psql', 'pg_restore'"))


def mark_whole() -> None:
    """For `migrate`: install the marker and the function behind `IS_WHOLE`, if they are missing."""
    if connection.vendor == "sqlite" or _is_marked():
        return
    schema = tickets.schema()
    with sql.short_transaction(sql.IDLE_SECONDS):
        tickets.lock_installation()
        if not _is_marked():
            sql.run(f"""DROP TABLE IF EXISTS {schema}.changes_loaded;
                CREATE TABLE {schema}.changes_loaded (id integer PRIMARY KEY
                    CONSTRAINT {MARKER} REFERENCES {schema}.changes_loaded);
                CREATE OR REPLACE FUNCTION {schema}.changes_is_whole() RETURNS boolean
                    LANGUAGE plpgsql STABLE AS $body${BODY}$body$""")


def index_oid() -> int | None:
    """Changes when a dump is loaded over the tables, since that drops this index first."""
    if connection.vendor == "sqlite":
        return None
    [(oid,)] = sql.run("SELECT to_regclass('event_position')::oid")
    return int(oid or 0)


def refusal() -> RetryLater:
    return RetryLater("The database is being restored. Try again shortly.", seconds=5)


def _is_marked() -> bool:
    has_marker = _holds(f"to_regclass('changes_loaded') IS NOT NULL AND NOT ({LACKS_MARKER})")
    return has_marker and tickets.function_body("changes_is_whole") == BODY


def _holds(condition: str) -> bool:
    return connection.vendor == "postgresql" and bool(sql.run(f"SELECT {condition}")[0][0])
