"""Removes users' text from the database, and from SQLite's files."""

from collections.abc import Collection

from django.db import connection, transaction
from django.db.models import QuerySet
from django.utils import timezone

from changes.recovery import takebacks
from changes.utils.chunks import CHUNK
from notes.models import Erasure, Note, Report
from notes.utils import checkpoints

WITHDRAWAL, ERASURE = "note withdrawn", "report erased"


def erase_notes(notes: Collection[Note]) -> None:
    """The caller stores the withdrawals, in the same transaction."""
    pks = [note.pk for note in notes]
    Note.objects.filter(pk__in=pks).update(is_withdrawn=True, **dict.fromkeys(Note.TEXT, ""))
    blank_reports(Report.objects.filter(note__in=pks), with_note=True)
    takebacks.note(WITHDRAWAL, [note.uid for note in notes])


def blank_reports(reports: QuerySet[Report], *, with_note: bool) -> None:
    """Call it in a transaction."""
    now = timezone.now()
    pks = reports.order_by("pk").values_list("pk", flat=True)
    erasures = [Erasure(report_id=pk, erased_at=now, with_note=with_note) for pk in pks]
    if erasures:
        Erasure.objects.bulk_create(erasures, batch_size=CHUNK, ignore_conflicts=True)
        reports.update(is_erased=True, **dict.fromkeys(Report.TEXT, ""))
    flush_log_on_commit()


def flush_log_on_commit() -> None:
    """Old pages stay in the write-ahead log and the main file until a checkpoint.

    A long read, such as a backup, or a crash can prevent one, so upkeep repeats it.
    """
    if connection.vendor == "sqlite":
        transaction.on_commit(lambda: checkpoints.empty_log(seconds=1), robust=True)
