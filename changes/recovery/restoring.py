"""Tells a database that is whole from one that a dump is still being loaded into."""

from django.db import connection

from changes.errors import RetryLater
from changes.utils import sql

# A dump makes its indexes after it has loaded all its rows.
IS_WHOLE = {
    "postgresql": "(to_regclass('event_position') IS NOT NULL"
    " AND to_regclass('changes_scopeentry_pkey') IS NOT NULL)",
    "sqlite": "true",
}


def is_under_way() -> bool:
    """Also while pg_restore works on other tables, or on several at once."""
    if connection.vendor == "sqlite":
        return False
    [(under_way,)] = sql.run(
        f"""SELECT NOT {IS_WHOLE["postgresql"]} OR EXISTS (
            SELECT FROM pg_stat_get_activity(NULL) WHERE application_name = 'pg_restore'
            AND datid = (SELECT oid FROM pg_database WHERE datname = current_database()))"""
    )
    return bool(under_way)


def index_oid() -> int | None:
    """Changes when a dump is loaded over the tables, since that drops this index first."""
    if connection.vendor == "sqlite":
        return None
    [(oid,)] = sql.run("SELECT to_regclass('event_position')::oid")
    return int(oid or 0)


def refusal() -> RetryLater:
    return RetryLater("The database is being restored. Try again shortly.", seconds=5)
