"""Commit order on PostgreSQL. SQLite has one writer at a time, so its outbox ids give that order.

A transaction's first write for a feed takes a ticket, and its outbox rows carry that ticket's id.
As the transaction commits, a deferred trigger gives the ticket its `commit_order` from a sequence.

The tickets' table is no model, so `flush` leaves it alone: PostgreSQL would refuse to truncate a
table whose deferred triggers have yet to fire.
"""

from collections.abc import Collection

from django.db import connection

from changes.utils.sql import literal, run
from changes.utils.statements import Statements

SCHEMA = "(SELECT relnamespace FROM pg_class WHERE oid = to_regclass('changes_outbox'))"
# Names the setting that holds the open ticket's id until the transaction ends. It cannot have a -.
SETTING = "'changes.ticket_' || translate({feed}, '-', '$')"

TAKE = """
    DECLARE setting text := {setting};
        ticket bigint := nullif(current_setting(setting, true), '');
    BEGIN
        IF ticket IS NULL THEN
            -- The watermark relies on a transaction having its id before its ticket.
            ticket := pg_current_xact_id()::text;
            ticket := set_config(setting, nextval({sequence})::text, true);
            INSERT INTO {schema}.changes_ticket VALUES ($1, ticket, ticket, statement_timestamp());
        END IF;
        RETURN ticket;
    END"""
COMMIT = r"""
    DECLARE latest bigint := nextval({sequence}); setting text;
    BEGIN
        -- SET CONSTRAINTS ALL IMMEDIATE fires this before the commit, so it queues itself again.
        IF pg_trigger_depth() > 1 OR (NEW.queued != statement_timestamp()
                AND current_query() !~* '^\s*(COMMIT|END)\M') THEN
            SET CONSTRAINTS {schema}.changes_commit DEFERRED;
            UPDATE {schema}.changes_ticket SET commit_order = latest, queued = statement_timestamp()
            WHERE ctid = NEW.ctid;
            RETURN NULL;
        END IF;
        -- If nobody has drawn a number since this ticket's, it is in commit order already.
        IF latest != NEW.commit_order + 1 THEN
            UPDATE {schema}.changes_ticket SET commit_order = latest, queued = NULL
            WHERE ctid = NEW.ctid;
        END IF;
        -- Another deferred trigger may still write, and that needs a later ticket.
        setting := set_config({setting}, '', true);
        RETURN NULL;
    END"""
SIGNATURES = {
    "changes_take_ticket": "(text) RETURNS bigint LANGUAGE plpgsql",
    # Under SERIALIZABLE, a scan of the table would make concurrent writers fail each other.
    "changes_commit": """() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_tidscan = on""",
}


def schema() -> str:
    """The quoted schema of the engine's tables."""
    return str(run(f"SELECT {SCHEMA}::regnamespace::text")[0][0])


def function_body(name: str) -> str | None:
    query = f"SELECT prosrc FROM pg_proc WHERE pronamespace = {SCHEMA} AND proname = %s"
    return next((body for (body,) in run(query, [name])), None)


def is_installed() -> bool:
    """Whether commits are being put in order."""
    if connection.vendor == "sqlite":
        return True
    trigger = """SELECT 1 FROM pg_trigger WHERE tgrelid = to_regclass('changes_ticket')
        AND tgname = 'changes_commit' AND tgenabled = 'A'"""
    return bool(run(trigger)) and all(function_body(n) == body for n, body in _bodies().items())


def install() -> bool:
    """Returns whether any ticket was taken before, and so may have missed its turn."""
    for name, body in _bodies().items():
        function = f"{schema()}.{name}{SIGNATURES[name]}"
        run(f"CREATE OR REPLACE FUNCTION {function} AS $body${body}$body$")
    run(f"""REVOKE ALL ON FUNCTION {schema()}.changes_commit() FROM PUBLIC;
        DROP TRIGGER IF EXISTS changes_commit ON changes_ticket;
        CREATE CONSTRAINT TRIGGER changes_commit AFTER INSERT OR UPDATE ON changes_ticket
            DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.queued IS NOT NULL)
            EXECUTE FUNCTION {schema()}.changes_commit();
        ALTER TABLE changes_ticket ENABLE ALWAYS TRIGGER changes_commit""")
    return bool(run("SELECT is_called FROM changes_commit_order")[0][0])


def close_own(feed: str) -> None:
    """Put this transaction's writes so far last in the order, so that it can number them itself."""
    if connection.vendor == "postgresql":
        setting = SETTING.format(feed="%(feed)s")
        run(
            f"""UPDATE changes_ticket SET commit_order = nextval('changes_commit_order'),
                queued = NULL
            WHERE feed = %(feed)s AND id = nullif(current_setting({setting}, true), '')::bigint
            RETURNING set_config({setting}, '', true)""",
            {"feed": feed},
        )


def remove(feed: str, commit_orders: Collection[int], statements: Statements) -> None:
    if commit_orders:
        statements.add(
            "DELETE FROM changes_ticket WHERE feed = %s AND commit_order = ANY (%s)",
            feed,
            f"{{{','.join(map(str, commit_orders))}}}",
        )


def _bodies() -> dict[str, str]:
    names = {"schema": (name := schema()), "sequence": literal(f"{name}.changes_commit_order")}
    return {
        "changes_take_ticket": TAKE.format(setting=SETTING.format(feed="$1"), **names),
        "changes_commit": COMMIT.format(setting=SETTING.format(feed="NEW.feed"), **names),
    }
