"""Advances the engine's sequences when they are behind their tables.

Logical replication copies no sequence, and one can be set back by hand.
"""

import logging
from itertools import compress

from django.apps import apps
from django.db import OperationalError, connection

from changes.backends.postgresql import tickets, transactions, watermark
from changes.feeds import registry
from changes.models import Head, OutboxRow, Rewrite
from changes.utils import sql

logger = logging.getLogger(__name__)

MAY_ADVANCE = "has_sequence_privilege({0}, 'SELECT') AND has_sequence_privilege({0}, 'UPDATE')"
LAST_DRAWN = "(SELECT last_value - (NOT is_called)::integer FROM {})"
# For each feed: the highest commit order in use, the highest in its watermark, and the last drawn.
COMMIT_ORDERS = f"""SELECT feed, greatest(
        (SELECT max(commit_order) FROM changes_ticket
            WHERE feed = changes_head.feed AND commit_order > drawn),
        CASE WHEN {watermark.IS_VALID} THEN seen END, 0) AS counts, seen, drawn
    FROM changes_head, {LAST_DRAWN.format(tickets.ORDER)} AS sequence (drawn), greatest(
        (watermark->>'cleared')::bigint, (watermark->'candidate'->>0)::bigint, 0) AS seen"""


def catch_up() -> None:
    """Advance the sequences, and ask for a repair where writes may have been misordered."""
    # One transaction per sequence, so that none locks a table while waiting for another.
    for table, sequence in _behind(_id_sequences()):
        with transactions.short(sql.IDLE_SECONDS):
            _catch_up_ids(table, sequence)
    if sql.run(f"SELECT {MAY_ADVANCE.format(sql.literal(tickets.ORDER))}")[0][0]:
        with transactions.short(sql.IDLE_SECONDS):
            _catch_up_commit_order()


def _id_sequences() -> list[tuple[str, str]]:
    """Each table of the engine's apps with its id sequence, if this role may advance that."""
    ours = [app for app in apps.get_app_configs() if app.name.partition(".")[0] == "changes"]
    tables = [model._meta.db_table for app in ours for model in app.get_models()]
    return sql.run(
        f"""SELECT name, sequence FROM unnest(%s::text[]) AS name
            JOIN pg_attribute ON attrelid = to_regclass(name) AND attname = 'id',
            pg_get_serial_sequence(attrelid::regclass::text, attname) AS sequence
        WHERE {MAY_ADVANCE.format("sequence")}""",
        [tables],
    )


def _behind(sequences: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those whose tables have higher ids. All of them, if one of the tables is locked."""
    tests = [f"(SELECT max(id) {_ahead(*it)})" for it in sequences]
    try:
        with transactions.short(sql.LOCK_SECONDS):
            return list(compress(sequences, sql.run(f"SELECT {', '.join(tests)}")[0]))
    except OperationalError as error:
        if not sql.lost_race(error):
            raise
        return sequences


def _ahead(table: str, sequence: str) -> str:
    return f"FROM {connection.ops.quote_name(table)} WHERE id > {LAST_DRAWN.format(sequence)}"


def _catch_up_ids(table: str, sequence: str) -> None:
    [(highest,)] = sql.run(f"SELECT max(id) {_ahead(table, sequence)}")
    if highest and _advance(sequence, highest) and table == OutboxRow._meta.db_table:
        for feed in registry.values():
            if OutboxRow.objects.filter(feed=feed.name).exists():
                for source in feed.sources:
                    Rewrite.note(source.label, feed.name)


def _catch_up_commit_order() -> None:
    rows = sql.run(f"SELECT * FROM ({COMMIT_ORDERS}) AS feeds WHERE greatest(counts, seen) > drawn")
    if not rows:
        return
    was_used = _advance(tickets.ORDER, max(max(row[1:]) for row in rows))
    for name, counts, _, drawn in rows:
        Head.objects.filter(feed=name).update(watermark=None)
        for source in registry[name].sources if was_used and name in registry else ():
            # An invalid watermark is too weak a sign to risk a new epoch for append_only.
            if counts > drawn or not source.append_only:
                Rewrite.note(source.label, name)


def _advance(sequence: str, to: int) -> bool:
    """Advance `sequence` if it is behind. Returns whether it may have been used while behind."""
    tickets.lock_installation()
    behind = f"FROM {sequence} WHERE {LAST_DRAWN.format(sequence)} < %s"
    rows = sql.run(f"SELECT is_called, setval(%s, %s) {behind}", [sequence, to, to])
    if rows:
        logger.warning("The sequence %s was behind its table, and has been advanced.", sequence)
    return bool(rows and rows[0][0])
