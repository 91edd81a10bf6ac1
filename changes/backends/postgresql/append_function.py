"""The PL/pgSQL function that locks a head, validates an `Append` and stores it."""

from changes.backends.base import DESCRIPTION_COLUMNS, HOLD_COLUMNS
from changes.backends.postgresql.dialect import CLOCK, XACT
from changes.backends.postgresql.load_state import IS_WHOLE
from changes.backends.postgresql.ticket_functions import BY_INDEX
from changes.capture.outbox import COLUMNS
from changes.utils.sql import LOCK_SECONDS

# The columns of each of an `Append`'s lists. Those marked ? may be null.
LISTS = {
    "events": """position:bigint tag:bigint committed_at:bigint record_type uid type audience
        occurred_at:timestamptz record_id subject scope_keys payload scoped_only:boolean
        stays_in change xact:bigint? context_at:bigint?""",
    "contexts": "first:bigint last:bigint text",
    "scope_entries": "key:uuid position:bigint",
    "old_descriptions": "source row_id",
    "descriptions": """source row_id record_id scope_keys state:smallint digest
        tombstone_state:smallint tombstone place:bigint? audience event_copy""",
    "old_snapshot_entries": "key:uuid place:bigint",
    "snapshot_entries": "key:uuid place:bigint",
    "requests": "source link operation row_key new_image held_by:bigint xact:bigint context",
    "holds": """id:bigint source row_id cause:smallint error since:bigint raised_at:bigint?
        retry_at:bigint timeouts:smallint given_up_through:bigint?""",
    "superseded": "held_by:bigint id:bigint",
    "held_writes": "held_by:bigint id:bigint",
    "rewrites": "label token",
}


def _given(name: str) -> str:
    """A list's rows as the table `given`, from a text that has one column after another."""
    columns, selected = LISTS[name].split(), []
    for number, column in enumerate(columns):
        label, _, type = column.partition(":")
        value = f"unnest(cells[{number} * size + 1 : {number + 1} * size])"
        value = f"nullif({value}, 'None')" if type.endswith("?") else value
        selected.append(f"{value}::{type.removesuffix('?') or 'text'} AS {label}")
    return f"""(SELECT {", ".join(selected)}
        FROM string_to_array({name}, separator) AS cells,
            LATERAL (SELECT cardinality(cells) / {len(columns)} AS size) AS counted) AS given"""


# Rows are deleted key by key, or until it has statistics PostgreSQL may read the whole table.
DEFINITION = f"""(
    the_feed text, old_revision bigint, old_position bigint, old_reserved bigint, old_code text,
    old_snapshot bigint, new_revision bigint, new_position bigint, new_tag bigint,
    new_extras_after bigint, new_slow_seconds text, new_watermark text,
    write_ids bigint[], removed_ids bigint[], ended_tickets bigint[], checksum numeric,
    separator text, {", ".join(f"{name} text" for name in LISTS)}
) RETURNS boolean VOLATILE {BY_INDEX} SET lock_timeout = {round(LOCK_SECONDS * 1000)} AS $body$
BEGIN
    -- It neither waits nor raises, since an error would put the records' data in the server's log.
    PERFORM FROM changes_head WHERE feed = the_feed AND {IS_WHOLE}
        AND (revision, position, reserved, code, snapshot)
            = (old_revision, old_position, old_reserved, old_code, old_snapshot)
        FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND OR checksum != (SELECT coalesce(sum(written + held_by), 0) FROM changes_outbox
        WHERE id = ANY (write_ids))
    THEN RETURN false; END IF;

    DELETE FROM changes_outbox WHERE id = ANY (removed_ids);
    DELETE FROM changes_ticket WHERE feed = the_feed AND commit_order = ANY (ended_tickets);
    IF events != '' THEN
        INSERT INTO changes_event (feed, position, tag, committed_at, record_type, uid, type,
            audience, occurred_at, record_id, subject, scope_keys, payload, scoped_only, stays_in,
            change, xact, context_at)
        SELECT the_feed, * FROM {_given("events")};
    END IF;
    IF contexts != '' THEN
        INSERT INTO changes_context (feed, first, last, text)
        SELECT the_feed, * FROM {_given("contexts")};
    END IF;
    IF scope_entries != '' THEN
        INSERT INTO changes_scopeentry (key, position) SELECT * FROM {_given("scope_entries")};
    END IF;
    IF old_descriptions != '' THEN
        DELETE FROM changes_description WHERE ctid = ANY (ARRAY (
            SELECT (SELECT ctid FROM changes_description
                WHERE (feed, source, row_id) = (the_feed, given.source, given.row_id))
            FROM {_given("old_descriptions")}));
    END IF;
    IF descriptions != '' THEN
        INSERT INTO changes_description (feed, source, row_id, {DESCRIPTION_COLUMNS})
        SELECT the_feed, * FROM {_given("descriptions")};
    END IF;
    IF old_snapshot_entries != '' THEN
        DELETE FROM changes_snapshotentry WHERE ctid = ANY (ARRAY (
            SELECT (SELECT ctid FROM changes_snapshotentry
                WHERE (key, place) = (given.key, given.place))
            FROM {_given("old_snapshot_entries")}));
    END IF;
    IF snapshot_entries != '' THEN
        INSERT INTO changes_snapshotentry (feed, key, place)
        SELECT the_feed, * FROM {_given("snapshot_entries")};
    END IF;
    IF superseded != '' THEN
        DELETE FROM changes_outbox WHERE ctid = ANY (ARRAY (
            SELECT unnest(ARRAY (SELECT ctid FROM changes_outbox
                WHERE (feed, held_by, ticket) = (the_feed, given.held_by, 0) AND id + 0 < given.id))
            FROM {_given("superseded")}));
    END IF;
    IF held_writes != '' THEN
        UPDATE changes_outbox SET held_by = given.held_by, ticket = 0
        FROM {_given("held_writes")} WHERE changes_outbox.id = given.id;
    END IF;
    IF requests != '' THEN
        INSERT INTO changes_outbox ({COLUMNS}, held_by, context, ticket)
        SELECT the_feed, source, link, operation, row_key, '', new_image, '', false, '', xact,
            {CLOCK}, held_by, context,
            CASE WHEN held_by = 0 THEN (SELECT changes_take_ticket(the_feed)) ELSE 0 END
        FROM {_given("requests")};
    END IF;
    IF holds != '' THEN
        DELETE FROM changes_heldrecord WHERE id = ANY (ARRAY (SELECT id FROM {_given("holds")}));
        INSERT INTO changes_heldrecord (feed, {HOLD_COLUMNS})
        SELECT the_feed, * FROM {_given("holds")}
        WHERE (SELECT true FROM changes_outbox
            WHERE feed = the_feed AND held_by = given.id ORDER BY ticket, id LIMIT 1);
    END IF;
    IF rewrites != '' THEN
        INSERT INTO changes_rewrite (label, token) SELECT * FROM {_given("rewrites")}
        ON CONFLICT (label) DO UPDATE SET token = excluded.token, compared = NULL;
    END IF;
    UPDATE changes_head SET revision = new_revision, position = new_position, tag = new_tag,
        extras_after = new_extras_after, slow_seconds = new_slow_seconds::jsonb,
        watermark = new_watermark::jsonb || jsonb_build_object('xmin', {XACT} % 4294967296),
        retry_at = CASE WHEN holds = '' THEN retry_at
            ELSE (SELECT min(retry_at) FROM changes_heldrecord WHERE feed = the_feed) END
    WHERE feed = the_feed;
    RETURN true;
END $body$"""
