"""Removes users' text from the database, and from SQLite's files."""

import time
from collections.abc import Collection

from django.db import connection, transaction
from django.db.models import QuerySet

from changes.utils.sql import sqlite_patience
from notes.models import Note, Report


def erase_notes(pks: Collection[int]) -> None:
    """The caller stores the withdrawals, in the same transaction."""
    Note.objects.filter(pk__in=pks).update(is_withdrawn=True, **dict.fromkeys(Note.TEXT, ""))
    erase_reports(Report.objects.filter(note__in=pks))


def erase_reports(reports: QuerySet[Report]) -> None:
    # No event: feeds carry identities, and those stay.
    reports.update(is_erased=True, **dict.fromkeys(Report.TEXT, ""))
    flush_log_on_commit()


def flush_log_on_commit() -> None:
    if connection.vendor == "sqlite":
        transaction.on_commit(lambda: flush_log(tries=20), robust=True)


def flush_log(tries: int = 1) -> None:
    """Old pages stay in the write-ahead log and the main file until a checkpoint.

    A long read, such as a backup, or a crash can prevent one, so upkeep repeats it.
    """
    for _ in range(tries):
        # Briefly, since it holds the write lock while it waits for readers.
        with sqlite_patience(0.02), connection.cursor() as cursor:
            busy, *_ = cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if not busy:
            return
        time.sleep(0.05)
