"""Execute wrappers that keep track of writes while migrations run."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from django.db import connection, transaction

from changes import guard
from changes.backends import backend
from changes.capture import triggers
from changes.capture.tables import UNFIT, Capture, column_of
from changes.models import Head, Rewrite
from changes.utils.sql import clock, run
from changes.utils.times import SECOND

# For this long after `migrate` begins, a record that cannot be described is tried again.
RETRY_SECONDS = 600
RESHAPES = re.compile(r"\b(ALTER|DROP)\s+TABLE\b", re.IGNORECASE)
OUR_OWN = re.compile(r'ENABLE (ALWAYS|REPLICA) TRIGGER "?(0_)?changes_')
WRITTEN_TABLE = re.compile(
    r"""\b(?:INTO|UPDATE(?:\s+OR\s+\w+)?|DELETE\s+FROM|TRUNCATE(?:\s+TABLE)?)\s+(?:ONLY\s+)?
    (?:["\w]+\.)?["\[`]?([\w$-]+)""",
    re.IGNORECASE | re.VERBOSE,
)


def watch() -> None:
    tables = connection.introspection.table_names()
    if Head._meta.db_table not in tables:
        return
    has_outbox = "migrating_until" in backend.triggers.columns(Head._meta.db_table)
    if has_outbox:
        Head.objects.update(migrating_until=clock() + RETRY_SECONDS * SECOND)
        connection.execute_wrappers.insert(0, KeepTriggers())
    if not has_outbox or Head.objects.filter(sources__isnull=True).exists():
        connection.execute_wrappers.insert(0, NoteRewrites())


def stop_watching() -> None:
    wrappers = connection.execute_wrappers
    wrappers[:] = [w for w in wrappers if not isinstance(w, KeepTriggers | NoteRewrites)]


class KeepTriggers:
    """Keeps the triggers working through ALTER TABLE, and asks for a repair if columns change.

    A column change fires no trigger. If copied columns change, images get the schema hash UNFIT
    until `migrate` ends.
    """

    def __init__(self) -> None:
        installed = backend.triggers.installed()
        self.hashes = {
            capture: capture.schema_hash if triggers.is_current(capture) else UNFIT
            for capture in triggers.declared()
            if capture.name in installed
        }

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        text = str(sql)
        # Our own statements pass through here too.
        if not RESHAPES.search(text) or OUR_OWN.search(text):
            return execute(sql, *rest)
        must_drop = backend.triggers.OBSTRUCT_ALTER_TABLE
        # DETACH PARTITION CONCURRENTLY refuses to run in a transaction.
        with transaction.atomic() if must_drop else nullcontext():
            before = {capture: _layout_of(capture) for capture in self.hashes}
            for name in backend.triggers.installed() if must_drop else ():
                backend.triggers.drop(name)
            result = execute(sql, *rest)
            if not backend.triggers.columns("changes_outbox"):
                return result
            for capture in self.hashes:
                if (layout := _layout_of(capture)) != before[capture]:
                    Rewrite.note(capture.source.label, capture.source.feed.name)
                if changed := layout.copied != before[capture].copied:
                    self.hashes[capture] = UNFIT
                if (
                    (changed or must_drop)
                    and triggers.has_table(capture)
                    and backend.triggers.can_install()
                ):
                    backend.triggers.install(capture, self.hashes[capture])
        return result


class Layout(NamedTuple):
    copied: list[Any]
    watched: list[Any]
    storage: object


def _layout_of(capture: Capture) -> Layout:
    # Django remakes a SQLite table under this name, drops the old one, and renames the new.
    columns = backend.triggers.columns(capture.table) or backend.triggers.columns(
        f"new__{capture.table}"
    )
    copied, watched = (
        [columns.get(column_of(f)) for f in fs] for fs in (capture.fields, capture.watched)
    )
    return Layout(copied, watched, backend.triggers.storage(capture.table))


class NoteRewrites:
    """Notes the tracked tables that are written in an upgrade from format 1, before triggers."""

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        result = execute(sql, *rest)
        written = {name.lower() for name in WRITTEN_TABLE.findall(str(sql))}
        if written and not guard.is_untracked() and rest[-1]["cursor"].rowcount:
            # Note the write in the migration's own transaction, since a later migration may fail.
            for capture in triggers.declared():
                if capture.table.lower().rpartition(".")[2].strip('"') in written:
                    statement = "INSERT INTO changes_rewrite (label) VALUES (%s)"
                    run(f"{statement} ON CONFLICT DO NOTHING", [capture.source.label])
        return result
