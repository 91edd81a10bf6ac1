from collections.abc import Iterable
from typing import Any

import orjson
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from changes.admin.markup import Link, Table, counted, events_link, moment, verbatim
from changes.admin.records import RecordAdmin
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Part, Verb
from changes.log.status import count
from changes.utils.text import many
from notes import moderation
from notes.admin import previews
from notes.admin.base import ByAuthor, PostAdmin, referring_to, title_of
from notes.admin.search import FullTextSearch
from notes.models import NOT_ERASED, OPEN_FLAG, PUBLISHED, Account, Note, Report, Withdrawal
from notes.topics import topic_key

CONTENT = ("title", "topic", "kind", "text", "its_context", "its_sources", "its_links", "account")


class NotesByAuthor(ByAuthor):
    condition = PUBLISHED
    condition_in_words = "not withdrawn"


class Flagged(admin.SimpleListFilter):
    title = "flags"
    parameter_name = "flagged"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("yes", "Has an open flag")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Note]) -> QuerySet[Note]:
        flagged = Report.objects.filter(OPEN_FLAG).values("note")
        return queryset.filter(pk__in=flagged) if self.value() else queryset


class State(admin.SimpleListFilter):
    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("published", "Published"), ("withdrawn", "Withdrawn")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Note]) -> QuerySet[Note]:
        # The withdrawals have an index in the list's order, which `is_withdrawn` lacks.
        conditions = {"published": PUBLISHED, "withdrawn": Q(withdrawal__isnull=False)}
        return queryset.filter(conditions.get(self.value() or "", Q()))


@admin.register(Note)
class NoteAdmin(FullTextSearch, PostAdmin):
    list_display = ("heading", "author", "topic", "kind", "created_at")
    list_filter = (NotesByAuthor, Flagged, State)
    search_fields = ("title", "account__label")
    search_help_text = (
        "Words or a link in a note, its id or URL, a topic, an account's id,"
        " or part of a title or label."
    )
    fields = (
        *("uid", "state", *CONTENT),
        *("created_at", "origin", "revision", "standing_reports", "events"),
    )

    def whole_matches(self, term: Term) -> list[Q]:
        listed = [*referring_to("account", Account, term), Q(topic_key=topic_key(term.text))]
        return [Q(uid__in=term.pieces), Q(origin=term.text), *(PUBLISHED & it for it in listed)]

    def caption(self, note: Note) -> str:
        return title_of(note)

    @admin.display(description="title")
    def heading(self, note: Note) -> str:
        return self.name_of(note)

    def state(self, note: Note) -> str:
        if not note.is_withdrawn:
            return "Published"
        operator = note.withdrawal.operator
        by = {"": "its author", "import": "an import", "restore": "a restore"}.get(
            operator, operator
        )
        return f"Withdrawn at {moment(note.withdrawal.withdrawn_at)} by {by}"

    def standing(self, note: Note) -> str:
        return f"{self.name_of(note)}: {self.state(note)}. {self.standing_reports(note)}."

    def text(self, note: Note) -> str:
        return verbatim(note.body)

    @admin.display(description="context")
    def its_context(self, note: Note) -> str:
        return verbatim(note.context)

    @admin.display(description="sources")
    def its_sources(self, note: Note) -> list[str]:
        return list(orjson.loads(note.sources or "[]"))

    @admin.display(description="links")
    def its_links(self, note: Note) -> list[str | Note]:
        lines: list[str | Note] = []
        for name, link in orjson.loads(note.links or "{}").items():
            lines.append(f"{name}: {link['origin']}, revision {link['revision']}")
            lines.append(getattr(note, name) or "It matched no note here.")
        return lines

    @admin.display(description="reports")
    def standing_reports(self, note: Note) -> str:
        reports, flags = (count(note.reports.filter(it)) for it in (NOT_ERASED, OPEN_FLAG))
        return f"{counted(reports, 'report')}, {counted(flags, 'open flag')}"

    def events(self, note: Note) -> Link:
        """With those of its reports."""
        return events_link(note.uid, by="subject")

    def related(self, request: HttpRequest, note: Note) -> Iterable[Table | None]:
        yield self.listing(request, "report", note.reports.filter(NOT_ERASED), note=note.uid)

    def to_withdraw(self, notes: list[Note]) -> Iterable[Part]:
        return previews.of_withdrawal(notes)

    @Verb("Withdraw", when=lambda note: not note.is_withdrawn, many=True, preview=to_withdraw)
    def withdraw(self, request: HttpRequest, notes: list[Note]) -> Done:
        """The text of each note and of its reports is erased for good.

        Readers get a withdrawal event, and the note's URL answers 410.
        """
        return withdraw(request, notes)

    def to_keep(self, notes: list[Note]) -> Iterable[Part]:
        flags = Report.objects.filter(OPEN_FLAG, note__in=notes)
        return previews.of_reports("To be dismissed", flags, "flag")

    @Verb(
        "Dismiss flags",
        when=lambda note: note.reports.filter(OPEN_FLAG).exists(),
        many=True,
        permissions="change_report",
        preview=to_keep,
    )
    def dismiss(self, request: HttpRequest, notes: list[Note]) -> Done:
        """Every open flag on each note leaves the queue, and its thread shows it as dismissed."""
        return dismiss(request, Report.objects.filter(note__in=notes))


def withdraw(request: HttpRequest, notes: list[Note]) -> Done:
    done = moderation.withdraw([note.pk for note in notes], request.user.get_username())
    return Done(f"Withdrew {many(done, 'note')}.", changed=bool(done), touched=[*{*notes}])


def dismiss(request: HttpRequest, reports: QuerySet[Report]) -> Done:
    done = moderation.dismiss(reports, request.user.get_username())
    return Done(f"Dismissed {many(done, 'flag')}.", changed=bool(done))


@admin.register(Withdrawal)
class WithdrawalAdmin(RecordAdmin):
    list_display = ("note", "withdrawn_at", "operator")
    list_select_related = ("note",)
    search_fields = ("operator",)
    search_help_text = "A note's id or URL, or part of an operator's name."
    fields = ("note", "withdrawn_at", "operator", "events")

    def whole_matches(self, term: Term) -> list[Q]:
        return referring_to("note", Note, term)

    def events(self, withdrawal: Withdrawal) -> Link:
        return events_link(withdrawal.note.uid)
