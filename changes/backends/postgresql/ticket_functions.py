"""The PL/pgSQL functions behind `tickets`: two for writers, and two for numbering and polls."""

from changes.backends.postgresql.dialect import CLOCK
from changes.utils.sql import literal

# The columns of a `Write`.
WRITE_COLUMNS = {
    "id": "bigint",
    **dict.fromkeys(["source", "link", "operation", "row_key", "old_image", "new_image"], "text"),
    "stamp": "text",
    "unsure": "boolean",
    "described": "text",
    **dict.fromkeys(["written", "ticket", "held_by", "xact"], "bigint"),
    "context": "text",
}
# The setting that holds the open ticket's id. A setting's name cannot contain a hyphen.
SETTING = "'changes.ticket_' || translate({feed}, '-', '$')"
# A queue's statistics are always out of date. Left to them, the planner may read or sort a whole
# backlog, or all its deleted rows, where one index has the order.
BY_INDEX = """LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
    SET max_parallel_workers_per_gather = 0"""


def skip_if_replicated(schema: str) -> str:
    """Ends a trigger in the worker of a subscription that also brings the outbox's rows."""
    return f"""IF current_setting('session_replication_role') = 'replica' THEN
            IF EXISTS (
                SELECT FROM pg_stat_get_subscription(NULL)
                    JOIN pg_subscription_rel ON srsubid = subid
                WHERE pid = pg_backend_pid()
                    AND srrelid = to_regclass({literal(f"{schema}.changes_outbox")}))
            THEN RETURN NULL; END IF;
        END IF;"""


def definitions(schema: str) -> dict[str, tuple[str, str]]:
    """By name, each function's signature and body."""
    return {
        "changes_take_ticket": _take_ticket(schema),
        "changes_commit": _commit(schema),
        "changes_last_ticket": _last_ticket(schema),
        "changes_next_writes": _next_writes(schema),
    }


def _take_ticket(schema: str) -> tuple[str, str]:
    """The id of this transaction's ticket for a feed."""
    body = f"""
    DECLARE setting text := {SETTING.format(feed="$1")};
        ticket bigint := nullif(current_setting(setting, true), '');
    BEGIN
        IF ticket IS NULL THEN
            -- The watermark relies on a transaction having its id before its ticket.
            ticket := pg_current_xact_id()::text;
            ticket := set_config(setting, {_draw(schema)}::text, true);
            INSERT INTO {schema}.changes_ticket VALUES ($1, ticket, ticket, statement_timestamp());
        END IF;
        RETURN ticket;
    END"""
    return "(text) RETURNS bigint LANGUAGE plpgsql", body


def _commit(schema: str) -> tuple[str, str]:
    """The deferred trigger that gives a ticket its final commit order."""
    # Under SERIALIZABLE, a scan of the table would make concurrent writers fail each other.
    signature = """() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_tidscan = on"""
    update = f"UPDATE {schema}.changes_ticket SET commit_order = latest"
    body = rf"""
    DECLARE latest bigint; setting text;
    BEGIN
        {skip_if_replicated(schema)}
        latest := {_draw(schema)};
        -- SET CONSTRAINTS ALL IMMEDIATE fires this before the commit, so it queues itself again.
        -- That is so inside the write's own trigger, in a later statement, or later in its message.
        IF pg_trigger_depth() > 1 OR (CASE WHEN NEW.queued != statement_timestamp()
            THEN current_query() !~* E'^\\s*(COMMIT|END)\\M'
            ELSE NEW.commit_order = NEW.id AND strpos(current_query(), ';') > 0
                AND current_query() ~* E'SET\\s+CONSTRAINTS' END)
        THEN
            SET CONSTRAINTS {schema}.changes_commit DEFERRED;
            {update}, queued = statement_timestamp() WHERE ctid = NEW.ctid;
            RETURN NULL;
        END IF;
        -- Lag counts from the commit. After a short transaction, the writes' own times will do.
        IF clock_timestamp() > transaction_timestamp() + '0.25 s' THEN
            {update}, queued = NULL, committed_at = {CLOCK} WHERE ctid = NEW.ctid;
        -- If nobody has drawn a number since this ticket's, it is in commit order already.
        ELSIF latest != NEW.commit_order + 1 THEN
            {update}, queued = NULL WHERE ctid = NEW.ctid;
        END IF;
        -- Another deferred trigger may still write, and that needs a later ticket.
        setting := set_config({SETTING.format(feed="NEW.feed")}, '', true);
        RETURN NULL;
    END"""
    return signature, body


def _last_ticket(schema: str) -> tuple[str, str]:
    """A feed's highest commit order. Zero if its rows have no ticket, and null if it has none."""
    body = f"""BEGIN RETURN coalesce(
        (SELECT commit_order {_tickets(schema)} DESC LIMIT 1),
        (SELECT ticket {_rows(schema, "0")} LIMIT 1));
    END"""
    return f"(text, cleared bigint) RETURNS bigint STABLE {BY_INDEX}", body


def _next_writes(schema: str) -> tuple[str, str]:
    """A feed's next writes, each after its ticket's order and time, and the batch's size so far.

    A ticket with no rows gives nulls.
    """
    typed = ", ".join(f"{name} {type}" for name, type in WRITE_COLUMNS.items())
    signature = f"""(text, cleared bigint, most bigint, bytes bigint)
        RETURNS TABLE (commit_order bigint, committed_at bigint, bytes_so_far bigint, {typed})
        STABLE {BY_INDEX} SET work_mem = '16MB'"""
    texts = ("old_image", "new_image", "described", "context")
    lengths = " + ".join(f"octet_length({it})" for it in texts)
    size = f"coalesce({lengths}, 0)"
    # The lateral join reads ticket by ticket, in order, and stops at the limit.
    body = f"""#variable_conflict use_column
    BEGIN RETURN QUERY
        SELECT commit_order, committed_at, bytes_so_far,
            {", ".join(f"{name}::{type}" for name, type in WRITE_COLUMNS.items())}
        FROM (
            SELECT *, sum({size}) OVER (ROWS UNBOUNDED PRECEDING) AS bytes_so_far
            FROM (
                SELECT next.commit_order, next.committed_at, write.* FROM (
                    SELECT 0::bigint AS id, 0::bigint AS commit_order, NULL::bigint AS committed_at
                    UNION ALL (SELECT id, commit_order, committed_at {_tickets(schema)})
                ) AS next LEFT JOIN LATERAL (
                    SELECT * {_rows(schema, "next.id")} LIMIT most
                ) AS write ON true
                WHERE next.id != 0 OR write.id IS NOT NULL LIMIT most
            ) AS counted
        ) AS sized WHERE bytes_so_far - {size} < bytes;
    END"""
    return signature, body


def _draw(schema: str) -> str:
    return f"nextval({literal(f'{schema}.changes_commit_order')})"


def _tickets(schema: str) -> str:
    where = "WHERE feed = $1 AND commit_order > cleared"
    return f"FROM {schema}.changes_ticket {where} ORDER BY commit_order"


def _rows(schema: str, ticket: str) -> str:
    # A range and not `=`, so that the primary key cannot give the order.
    where = f"WHERE feed = $1 AND held_by = 0 AND ticket BETWEEN {ticket} AND {ticket}"
    return f"FROM {schema}.changes_outbox {where} ORDER BY ticket, id"
