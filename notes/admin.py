from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from changes.admin.lists import RecordAdmin
from changes.admin.markup import events_link, search_link, verbatim
from changes.admin.verbs import VerbAdmin, verb
from notes import accounts, actions
from notes.models import Account, Note, Report, Withdrawal
from notes.topics import topic_key


class Flagged(admin.SimpleListFilter):
    title = "flags"
    parameter_name = "flagged"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("yes", "Flagged, not withdrawn")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Note]) -> QuerySet[Note]:
        flags = Report.objects.filter(outcome=Report.Outcome.FLAG, note__is_withdrawn=False)
        return queryset.filter(pk__in=flags.values("note")) if self.value() else queryset


@admin.register(Note)
class NoteAdmin(VerbAdmin):
    list_display = ("uid", "title", "topic", "kind", "created_at", "state")
    list_filter = (Flagged,)
    search_fields = ("uid", "origin")
    search_help_text = "A whole note id, origin, account id or topic."
    fields = (
        *("uid", "state", "title", "topic", "kind", "text", "context", "sources", "account"),
        *("created_at", "origin", "revision", "derived_from", "request", "its_reports", "events"),
    )

    def search(self, records: QuerySet[Note], term: str) -> QuerySet[Note]:
        if (named := super().search(records, term)).exists():
            return named
        published = records.filter(is_withdrawn=False)
        if account := Account.objects.filter(uid=term).first():
            return published.filter(account=account)
        return published.filter(topic_key=topic_key(term))

    def caption(self, note: Note) -> str:
        return f"{note.title} ({note})"

    def state(self, note: Note) -> str:
        return "withdrawn" if note.is_withdrawn else "published"

    def text(self, note: Note) -> str:
        return verbatim(note.body)

    @admin.display(description="reports")
    def its_reports(self, note: Note) -> str:
        flags = note.reports.filter(outcome=Report.Outcome.FLAG).count()
        return search_link("notes_report", note.uid, f"{note.reports.count()}, flags: {flags}")

    def events(self, note: Note) -> str:
        return events_link(note.uid)

    @verb("Withdraw", when=lambda note: not note.is_withdrawn)
    def withdraw(self, request: HttpRequest, note: Note) -> None:
        """The text of this note and of its reports is erased for good.

        Readers get a withdrawal event, and the note's URL answers 410.
        """
        actions.withdraw(note.uid, operator=request.user.get_username())


@admin.register(Report)
class ReportAdmin(VerbAdmin):
    list_display = ("uid", "outcome", "excerpt", "note", "created_at")
    list_filter = ("outcome",)
    list_select_related = ("note",)
    search_fields = ("uid",)
    search_help_text = "A whole report id or note id."
    fields = (
        "uid",
        "note",
        "outcome",
        "text",
        "context",
        "account",
        "created_at",
        "origin",
        "events",
    )

    def search(self, records: QuerySet[Report], term: str) -> QuerySet[Report]:
        note = Note.objects.filter(uid=term).first()
        return records.filter(note=note) if note else super().search(records, term)

    @admin.display(description="evidence")
    def excerpt(self, report: Report) -> str:
        return "(erased)" if report.is_erased else report.evidence[:80]

    @admin.display(description="evidence")
    def text(self, report: Report) -> str:
        return "(erased)" if report.is_erased else verbatim(report.evidence)

    def events(self, report: Report) -> str:
        return events_link(report.uid)

    @verb("Erase text", when=lambda report: not report.is_erased)
    def erase(self, request: HttpRequest, report: Report) -> None:
        """The evidence and context are erased for good. The report and its outcome stay."""
        actions.erase_report(report)


@admin.register(Withdrawal)
class WithdrawalAdmin(RecordAdmin):
    list_display = ("note", "withdrawn_at", "operator")
    list_select_related = ("note",)
    search_fields = ("note__uid",)
    search_help_text = "A whole note id."
    fields = ("note", "withdrawn_at", "operator", "events")

    def events(self, withdrawal: Withdrawal) -> str:
        return events_link(withdrawal.note.uid)


class LabelForm(forms.Form):
    label = forms.CharField(max_length=80, required=False, help_text="Shown as the author.")


@admin.register(Account)
class AccountAdmin(VerbAdmin):
    list_display = ("uid", "label", "is_active", "created_at")
    search_fields = ("uid",)
    search_help_text = "A whole account id."
    fields = ("uid", "label", "is_active", "created_at", "notes")

    def notes(self, account: Account) -> str:
        return search_link("notes_note", account.uid, "Show its published notes")

    @verb("Create account", form=LabelForm, permission="add_account")
    def create(self, request: HttpRequest, label: str) -> HttpResponse:
        """The next page shows the account's publishing key, once."""
        account, key = accounts.register(label)
        self.log_addition(request, account, "Create account")
        return self.show_secret(request, "Publishing key", account, key)

    @verb("Replace key", when=lambda account: True)
    def replace_key(self, request: HttpRequest, account: Account) -> HttpResponse:
        """The present key stops working at once. The next page shows the new one, once."""
        return self.show_secret(request, "Publishing key", account, accounts.replace_key(account))

    @verb("Disable", when=lambda account: account.is_active)
    def disable(self, request: HttpRequest, account: Account) -> None:
        """Its writes will get 401. Its notes stay published."""
        accounts.set_active(account, False)

    @verb("Enable", when=lambda account: not account.is_active)
    def enable(self, request: HttpRequest, account: Account) -> None:
        """Its key will work again."""
        accounts.set_active(account, True)

    @verb("Erase label", when=lambda account: account.label)
    def erase_label(self, request: HttpRequest, account: Account) -> None:
        """The label is erased for good, and its notes and reports show no author."""
        accounts.erase_label(account)
