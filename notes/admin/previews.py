"""What moderation would change, and whose posts those are."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from django.db.models import QuerySet

from changes.admin.markup import Table, counted, short, verbatim
from changes.admin.verb_declaration import Part
from changes.log.status import MOST_COUNTED
from changes.utils.text import many
from notes.models import NOT_ERASED, Note, Report

MOST_REPORTS_SHOWN = 50


class Reports(NamedTuple):
    """Some reports, as far as counts go. `newest` are the keys of those that a preview shows."""

    total: int
    authors: set[int]
    newest: list[int]
    is_exact: bool

    @classmethod
    def of(cls, reports: QuerySet[Report], *, is_exact: bool = True) -> "Reports":
        rows = dict(reports.order_by("-pk").values_list("pk", "account")[:MOST_COUNTED])
        newest = list(rows)[:MOST_REPORTS_SHOWN]
        return cls(len(rows), set(rows.values()), newest, is_exact and len(rows) < MOST_COUNTED)

    def table(self, title: str) -> Table:
        """The newest first, so that one which arrives later makes the page ask again."""
        shown = Report.objects.filter(pk__in=self.newest).select_related("note", "account")
        rows = [
            (it.note, it.account, it.outcome, verbatim(it.evidence), verbatim(it.context))
            for it in shown.order_by("-pk")
        ]
        footer = ""
        if self.total > len(rows) or not self.is_exact:
            footer = f"These are {len(rows)} of {self.at_least(self.total, 'report')}."
        return Table(title, ("Note", "Reported by", "Outcome", "Evidence", "Context"), rows, footer)

    def at_least(self, number: int, noun: str) -> str:
        return many(number, noun, or_more=not self.is_exact)


def of_reports(title: str, reports: QuerySet[Report], noun: str = "report") -> Iterator[Part]:
    found = Reports.of(reports)
    authors = found.at_least(len(found.authors), "author")
    yield f"This touches {authors}, who wrote {counted(found.total, noun)}."
    yield found.table(title)


def of_withdrawal(notes: Iterable[Note]) -> Iterator[Part]:
    unique = {note.pk: note for note in notes}
    writers = {note.account_id for note in unique.values()}
    reports = Reports.of(Report.objects.filter(NOT_ERASED, note__in=list(unique)))
    authors = reports.at_least(len(writers | reports.authors), "author")
    if others := len(reports.authors - writers):
        yield (
            f"This touches {authors}: {len(writers)} who wrote {many(len(unique), 'note')}, "
            f"and {others:,} whose reports are erased too."
        )
    else:
        yield f"This touches {authors}, who wrote {many(len(unique), 'note')}."
    rows = [(note, note.account, short(note.body)) for note in unique.values()]
    yield Table("To be withdrawn", ("Title", "Author", "Begins"), rows)
    if reports.total:
        yield reports.table("Reports to be erased with them")
