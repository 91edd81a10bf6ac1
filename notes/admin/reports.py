from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import Count, Model, Q, QuerySet
from django.http import HttpRequest

from changes.admin.filters import RelatedFilter
from changes.admin.lists import Rows
from changes.admin.markup import Link, Table, events_link, moment, short, verbatim
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Part, Verb
from changes.utils.text import many
from notes import moderation
from notes.admin import notes, previews
from notes.admin.base import ByAuthor, PostAdmin, referring_to, title_of
from notes.models import NOT_ERASED, OPEN_FLAG, Account, Erasure, Flag, Note, Report


class ReportsByAuthor(ByAuthor):
    condition = NOT_ERASED
    condition_in_words = "not erased"


class ReportsOnNote(RelatedFilter):
    title = parameter_name = "note"
    key = "uid"
    condition = NOT_ERASED
    condition_in_words = "not erased"


@admin.register(Report)
class ReportAdmin(PostAdmin):
    list_display: Any = ("excerpt", "verdict", "about", "author", "created_at")
    list_filter: ClassVar[Any] = (ReportsByAuthor, ReportsOnNote, "outcome")
    list_select_related = ("account", "note")
    search_fields: ClassVar[Any] = ("evidence", "note__title", "account__label")
    search_help_text = (
        "The id or URL of a report, note or account, or part of a text, title or label."
    )
    fields: ClassVar[Any] = (
        *("uid", "note", "verdict", "text", "its_context", "account", "created_at", "origin"),
        "events",
    )
    event_children: ClassVar[Any] = {Erasure: "report__uid"}

    def whole_matches(self, term: Term) -> list[Q]:
        owners = [*referring_to("note", Note, term), *referring_to("account", Account, term)]
        return [Q(uid__in=term.pieces), *owners]

    def caption(self, report: Report) -> str:
        return f"{report.get_outcome_display()}: {title_of(report.note)}"

    @admin.display(description="note")
    def about(self, report: Report) -> str:
        return short(title_of(report.note))

    @admin.display(description="evidence")
    def excerpt(self, report: Report) -> str:
        return "(erased)" if report.is_erased else short(report.evidence.strip()) or "(none)"

    @admin.display(description="evidence")
    def text(self, report: Report) -> str:
        return "(erased)" if report.is_erased else verbatim(report.evidence)

    @admin.display(description="context")
    def its_context(self, report: Report) -> str:
        return verbatim(report.context)

    @admin.display(description="outcome")
    def verdict(self, report: Report) -> str:
        if report.is_erased:
            return f"{report.outcome}, erased and not counted"
        if report.dismissed_at:
            return f"flag, dismissed by {report.dismissed_by} at {moment(report.dismissed_at)}"
        return report.outcome + ", open" * report.is_open_flag

    def standing(self, report: Report) -> str:
        gone = " Its note has been withdrawn." * report.note.is_withdrawn
        return (
            f"“{self.name_of(report)}” is {self.verdict(report)}.{gone} {super().standing(report)}"
        )

    def events(self, report: Report) -> Link:
        return events_link(report.uid)

    def related(self, request: HttpRequest, report: Report) -> Iterable[Table | None]:
        if not report.note.is_withdrawn:
            other: Any = self.admin_site.get_model_admin(Note)
            rows = [(other.label(it), other.cell(request, report.note, it)) for it in notes.CONTENT]
            yield Table("The note", ("Part", "Content"), rows)

    def to_erase(self, reports: list[Report]) -> Iterable[Part]:
        return previews.of_reports("To be erased", _queryset_of(reports))

    def to_dismiss(self, flags: list[Report]) -> Iterable[Part]:
        return previews.of_reports("To be dismissed", _queryset_of(flags), "flag")

    @Verb(
        "Erase text",
        when=lambda report: not report.is_erased,
        many=True,
        permissions="change_report",
        preview=to_erase,
    )
    def erase(self, request: HttpRequest, reports: list[Report]) -> Done:
        """The evidence and context below are erased for good.

        Each report stays, marked as erased, and no longer counts.
        """
        done = moderation.erase([report.pk for report in reports])
        return Done(f"Erased the text of {many(done, 'report')}.", changed=bool(done))

    @Verb(
        "Dismiss",
        when=lambda report: report.is_open_flag,
        many=True,
        permissions="change_report",
        preview=to_dismiss,
    )
    def dismiss(self, request: HttpRequest, flags: list[Report]) -> Done:
        """Each flag leaves the queue, and its note stays published. Its thread says so."""
        return notes.dismiss(request, _queryset_of(flags))


def _queryset_of(reports: list[Report]) -> QuerySet[Report]:
    return Report.objects.filter(pk__in=[report.pk for report in reports])


@admin.register(Flag)
class FlagAdmin(ReportAdmin):
    """The queue. It goes by the flags' own times, which an import keeps."""

    list_display = ("about", "written_by", "open_flags", "excerpt", "flagged_by", "flagged_at")
    list_select_related = ("account", "note__account")
    search_fields = (*ReportAdmin.search_fields, "note__account__label")
    list_filter = ()
    fields = ("note", "verdict", "text", "its_context", "account", "flagged_at")
    ordering = ("-created_at", "-pk")
    order_in_words = "newest first"
    # Each is joined to its note and two accounts.
    most_scanned = 5000

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.admin_site.get_model_admin(Report).has_view_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Flag]:
        return Flag.objects.filter(outcome=Report.Outcome.FLAG)

    def whole_matches(self, term: Term) -> list[Q]:
        return [*super().whole_matches(term), *referring_to("note__account", Account, term)]

    def written_by(self, flag: Flag) -> str:
        return self.author(flag.note)

    def flagged_by(self, flag: Flag) -> str:
        return self.author(flag)

    def scanned(self) -> QuerySet[Flag]:
        return Flag.objects.filter(OPEN_FLAG)

    def older_than(self, key: str) -> Q:
        at = Flag.objects.filter(pk=key).values_list("created_at", flat=True).first()
        return Q(created_at__lte=at) & ~Q(created_at=at, pk__gte=key)

    def as_new_as(self, key: Any) -> Q:
        return ~self.older_than(key)

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        rows = super().rows(request, records.filter(OPEN_FLAG), older, term)
        beside = self.scanned().filter(note__in={flag.note_id for flag in rows.found})
        counts = dict(beside.values_list("note").annotate(Count("note")))
        for flag in rows.found:
            flag.open_flags = counts.get(flag.note_id, 0)
        return rows

    @admin.display(description="its open flags")
    def open_flags(self, flag: Any) -> int:
        return int(flag.open_flags)

    def flagged_at(self, flag: Flag) -> Any:
        return flag.created_at

    def to_withdraw(self, flags: list[Flag]) -> Iterable[Part]:
        return previews.of_withdrawal(flag.note for flag in flags)

    def lock(self, records: Sequence[Model]) -> None:
        """Their notes too, so that no report arrives between the preview and a withdrawal."""
        flags: Sequence[Any] = records
        notes_admin: Any = self.admin_site.get_model_admin(Note)
        notes_admin.lock([flag.note for flag in flags])
        super().lock(records)

    @Verb(
        "Withdraw note",
        when=lambda flag: not flag.note.is_withdrawn,
        many=True,
        permissions="change_note",
        preview=to_withdraw,
    )
    def withdraw(self, request: HttpRequest, flags: list[Flag]) -> Done:
        """The text of each note and of its reports is erased for good, and its flags close."""
        return notes.withdraw(request, [flag.note for flag in flags])
