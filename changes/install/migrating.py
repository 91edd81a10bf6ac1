"""Execute wrappers that keep writes from passing unseen while migrations run."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from django.db import connection, transaction

from changes import guard
from changes.models import Head, Rewrite
from changes.tracking import hints, triggers
from changes.tracking.captures import Capture

RESHAPES = re.compile(r"\b(ALTER|DROP)\s+TABLE\b", re.IGNORECASE)


def watch() -> None:
    tables = connection.introspection.table_names()
    if Head._meta.db_table not in tables:
        return
    if "migrating" in triggers.backend().columns(Head._meta.db_table):
        Head.objects.update(migrating=True)
        connection.execute_wrappers.insert(0, KeepTriggers())
    else:
        connection.execute_wrappers.insert(0, NoteRewrites())


def stop_watching() -> None:
    wrappers = connection.execute_wrappers
    wrappers[:] = [w for w in wrappers if not isinstance(w, KeepTriggers | NoteRewrites)]


class KeepTriggers:
    """A changed table gets triggers with no stamp, which `migrate` ends by replacing.

    That makes it compare the table's records, as a change of columns fires no trigger.
    """

    def __init__(self) -> None:
        installed = triggers.backend().installed()
        self.stamps = {
            capture: capture.stamp if triggers.is_current(capture) else triggers.UNFIT
            for capture in triggers.declared()
            if capture.name in installed
        }

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        text = str(sql)
        # Our own statements pass through here too.
        if not RESHAPES.search(text) or "ENABLE ALWAYS TRIGGER" in text:
            return execute(sql, *rest)
        backend, on_sqlite = triggers.backend(), connection.vendor == "sqlite"
        # DETACH PARTITION CONCURRENTLY refuses to run in a transaction.
        with transaction.atomic() if on_sqlite else nullcontext():
            before = {capture: _shape(capture) for capture in self.stamps}
            storage = {capture: backend.storage(capture.table) for capture in self.stamps}
            # SQLite refuses to drop a column that a trigger names, and a remade table has none.
            for name in backend.installed() if on_sqlite else ():
                backend.drop(name)
            result = execute(sql, *rest)
            if not backend.columns("changes_outbox"):
                return result
            for capture in self.stamps:
                if backend.storage(capture.table) != storage[capture]:
                    Rewrite.note(capture.source.label)
                if changed := _shape(capture) != before[capture]:
                    self.stamps[capture] = triggers.UNFIT
                if (changed or on_sqlite) and triggers.has_table(capture):
                    backend.install(capture, self.stamps[capture])
        return result


def _shape(capture: Capture) -> list[Any]:
    backend = triggers.backend()
    # Django remakes a SQLite table under this name, drops the old one, and renames the new.
    columns = backend.columns(capture.table) or backend.columns(f"new__{capture.table}")
    return [columns.get(field.column) for field in capture.fields]


class NoteRewrites:
    """For the migrations that run together with the one that brings the outbox."""

    def __call__(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        result = execute(sql, *rest)
        written = {name.lower() for name in hints.WRITE.findall(str(sql))}
        if written and not guard.is_untracked() and rest[-1]["cursor"].rowcount:
            # In the migration's own transaction, since a later one may fail.
            for capture in triggers.declared():
                if hints.plain_name(capture.table) in written:
                    Rewrite.note(capture.source.label)
        return result
