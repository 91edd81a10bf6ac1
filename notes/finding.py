"""Finds a record by its public id, or says why not."""

from django.db.models import QuerySet

from changes.errors import Refusal
from notes.models import Note, Report
from notes.presenting import show_withdrawal


def not_found(what: str, uid: str) -> Refusal:
    return Refusal(f"There is no {what} {uid[:200]!r}.", code="not_found", status=404)


def withdrawn(note: Note) -> Refusal:
    identity = show_withdrawal(note.withdrawal)
    return Refusal("This note was withdrawn.", code="withdrawn", status=410, **identity)


def find_note(uid: str, among: QuerySet[Note] | None = None) -> Note:
    try:
        return (Note.objects.all() if among is None else among).get(uid=uid)
    except Note.DoesNotExist:
        raise not_found("note", uid) from None


def check_reportable(note: Note) -> None:
    if note.is_withdrawn:
        raise Refusal("This note was withdrawn, and has no reports.", code="not_found", status=404)


def find_report(uid: str) -> Report:
    try:
        report = Report.objects.select_related("note", "account").get(uid=uid)
    except Report.DoesNotExist:
        raise not_found("report", uid) from None
    check_reportable(report.note)
    return report
