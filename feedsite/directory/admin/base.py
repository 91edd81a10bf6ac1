from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from django.contrib import admin
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html_join

from changes.admin.markup import Link, Table, events_link, moment
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Verb
from changes.admin.verbs import VerbAdmin
from feedsite.directory.actions import history, records
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.admin import effects, filters, forms, mentions
from feedsite.directory.admin.mentions import Mentioning
from feedsite.directory.models import HistoryEntry, Organization, Record

ACTORS = {
    history.By.KEY: "the key of {}",
    history.By.RECHECK: "a DNS recheck",
    history.By.RESTORE: "a restore",
    history.By.UNKNOWN: "someone unrecorded",
}


def state_in(*states: str) -> Any:
    return lambda record: record.state in states


def actor(entry: HistoryEntry) -> Mentioning:
    return Mentioning(ACTORS.get(history.By(entry.by), "{}").format(entry.name))


def told(entry: HistoryEntry) -> Mentioning:
    text = f"{entry.change} by {actor(entry)} at {moment(entry.at)}. {entry.reason}"
    return Mentioning(text.strip())


def entered_state(record: Record) -> HistoryEntry | None:
    changes = ("requested", "registered", "granted", "activated", getattr(record, "state", ""))
    return history.of(record).filter(change__in=changes).last()


class DirectoryAdmin(VerbAdmin):
    history_title = "Every change, newest first"
    history_headings = ("Time", "Change", "Detail", "By", "Reason")
    most_scanned = 50_000

    def history(self, record: Record) -> QuerySet[HistoryEntry]:
        return history.of(record)

    def history_row(self, entry: HistoryEntry) -> Sequence[Any]:
        return (
            entry.at,
            entry.change,
            Mentioning(entry.detail),
            actor(entry),
            Mentioning(entry.reason),
        )

    def fingerprint(self, record: Record | None) -> object:
        return record and history.of(record).values_list("pk").last()

    def standing(self, record: Record | None) -> str:
        last = record and history.of(record).last()
        return Mentioning(mentions.named(f"Its last change: {told(last)}")) if last else ""

    def show(self, request: HttpRequest, value: Any) -> Any:
        if not (value and isinstance(value, Mentioning)):
            return super().show(request, value)
        parts = filter(None, mentions.split(request, value))
        return format_html_join("", "{}", ([self.show(request, part)] for part in parts))

    def page(self, request: HttpRequest, template: str, title: str, **context: Any) -> HttpResponse:
        paragraphs = [self.show(request, it) for it in context.pop("paragraphs", ()) if it]
        return super().page(request, template, title, paragraphs=paragraphs, **context)

    def lock(self, chosen: Sequence[Model]) -> None:
        records.lock()

    def verb_view(self, request: HttpRequest, name: str, object_id: str = "") -> HttpResponse:
        with history.acting(history.By.OPERATOR, request.user.get_username()):
            return super().verb_view(request, name, object_id)


class AnnouncedAdmin(DirectoryAdmin):
    list_filter: ClassVar[Any] = ("state", filters.ByOrganization)
    list_select_related = ("organization",)
    search_help_text = "An id, a SPIFFE ID, or words from its name and its organization's."
    name_field = "domain"

    def whole_matches(self, term: Term) -> list[Q]:
        return [Q((f"{it}__in", term.pieces)) for it in ("pk", "organization", self.name_field)]

    def caption(self, record: Any) -> str:
        return f"{getattr(record, self.name_field)}, of {record.organization.name}"

    @admin.display(description="organization")
    def owner(self, record: Any) -> Organization:
        organization: Organization = record.organization
        return organization

    def last_change(self, record: Record) -> list[Mentioning]:
        """Who put it in its present state, when and why, and then any later change."""
        entries = {entered_state(record), history.of(record).last()}
        return [told(it) for it in sorted(filter(None, entries), key=lambda entry: entry.pk)]

    def events(self, record: Record) -> Link:
        return events_link(record.pk)

    def loss(self, record: Any) -> str:
        """What others lose when this record ends, besides what depends on it."""
        return ""

    def to_revoke(self, record: Record, **fields: str) -> Iterable[str | Table]:
        return effects.rehearse(record, partial(revoke, record.pk), self.loss(record))

    @Verb(
        "Revoke",
        when=lambda it: it.state != "revoked",
        form=forms.OptionalReasonForm,
        preview=to_revoke,
    )
    def revoke(self, request: HttpRequest, record: Record, reason: str) -> Done:
        """This is final."""
        message = f"Revoked the {self.opts.verbose_name} on {{.{self.name_field}}}."
        return effects.perform(message, partial(revoke, record.pk), reason)
