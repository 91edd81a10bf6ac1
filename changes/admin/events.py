from itertools import product
from typing import Any

import orjson
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from changes.admin import event_filters as filters
from changes.admin.cursor_lookup import look_up
from changes.admin.dashboard import dashboard
from changes.admin.event_records import (
    events_of,
    events_of_children,
    ids_in,
    record_events_link,
    record_named,
    record_of,
    with_uid,
)
from changes.admin.forget_page import ForgettingAdmin
from changes.admin.lists import Rows
from changes.admin.markup import Link, moment, short, verbatim
from changes.admin.search_terms import Term
from changes.client import exact_json
from changes.feeds import registry
from changes.log import contexts, reading, status
from changes.log.cursors import MAX_POSITION
from changes.models import BLOCK, HAS_SUBJECT, Audience, Event
from changes.pipeline.events import fit, fit_id
from changes.utils.json import to_exact_json


@admin.register(Event)
class EventAdmin(ForgettingAdmin):
    list_display = ("type", "named", "recorded", "feed", "audience")
    list_filter = (
        filters.RecordFilter,
        filters.SubjectFilter,
        filters.FeedFilter,
        filters.TypeFilter,
        filters.AudienceFilter,
        filters.TimeFilter,
    )
    search_fields = ("uid", "record_id", "subject")
    search_help_text = (
        "A record, as app.model and its id. Or a whole event id, sequence, record id or subject,"
        " or a URL that holds one."
    )
    fields = (
        *("uid", "feed", "type", "audience", "recorded", "occurred_at", "position", "record"),
        *("events", "about", "readers", "forgetting", "context", "as_served"),
    )
    ordering = ("-position",)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        # Number the backlog before the filters list their choices.
        for feed in registry.values():
            reading.catch_up(feed)
        return super().get_changelist_instance(request)

    def older_than(self, key: str) -> Q:
        return filters.before(min(max(int(key), 0), MAX_POSITION))

    def whole_matches(self, term: Term) -> list[Q]:
        found, named = [], record_named(term.text)
        for piece in map(fit, term.pieces if named else {*term.pieces, *ids_in(term.text)}):
            # Query uid separately: with the list's order, SQLite skips the index.
            found += [Q(pk=pk) for pk in with_uid(piece).values_list("pk", flat=True)]
            found += [Q(record_id=piece), Q(HAS_SUBJECT, subject=piece)]
        if named:
            label, ids = named
            found += [Q(record_id=fit_id(id), record_type=label) for id in ids]
        found += events_of_children(self.admin_site, term.pieces)
        is_number = term.text.isascii() and term.text.isdigit() and len(term.text) < 19
        return found + ([Q(position=int(term.text))] if is_number else [])

    def rows(self, request: HttpRequest, records: QuerySet[Event], older: Q, term: Term) -> Rows:
        """Read one index range per combination of filters and merge them, to avoid a scan."""

        def choices(name: str, values: list[str]) -> list[Q]:
            return [Q((name, it)) for it in values if request.GET.get(name) in (None, "", it)]

        parts, order = [choices("feed", filters.feed_names())], list[Any](["-position"])
        if term.text:
            parts.append(self.whole_matches(term))
        elif record := request.GET.get("record"):
            parts.append(events_of(self.admin_site, record))
        elif "subject" not in request.GET and (
            request.GET.get("type") or request.GET.get("audience")
        ):
            parts += [choices("type", status.event_types()), choices("audience", Audience.values)]
            order.insert(0, BLOCK.desc())

        most = self.list_per_page
        numbered = records.filter(position__isnull=False).order_by(*order)
        keys: Any = numbered.values_list("position", "pk")
        found = {key for part in product(*parts) for key in keys.filter(*part)[: most + 1]}
        # Show every event at the last position: feeds can share one, and the next page skips it.
        last = min(sorted(found, reverse=True)[:most], default=(0, 0))[0]
        events = Event.objects.filter(pk__in=[pk for position, pk in found if position >= last])
        shown = sorted(events, key=lambda event: (-(event.position or 0), event.feed))
        return Rows(shown, last if len(shown) < len(found) else None)

    def caption(self, event: Event) -> str:
        return f"{event.type}: {event.subject or f'{event.record_type} {event.record_id}'}"

    @admin.display(description="record")
    def named(self, event: Event) -> str:
        name = short(f"{event.record_type} {event.record_id}")
        if event.subject in ("", event.record_id):
            return name
        return format_html('{}<div class="quiet">{}</div>', name, short(event.subject))

    def recorded(self, event: Event) -> str:
        return moment(event.recorded)

    def record(self, event: Event) -> Link | str:
        return record_of(self.admin_site, event)

    def events(self, event: Event) -> Link:
        text = "Show all events of this record"
        return record_events_link(text, event.feed, event.record_type, event.record_id)

    @admin.display(description="subject")
    def about(self, event: Event) -> Link | None:
        return (
            Link(event.subject, Event, query={"subject": event.subject}) if event.subject else None
        )

    def readers(self, event: Event) -> str:
        if not (feed := registry.get(event.feed)):
            return "No client sees this event, since its feed is no longer declared."
        page = reading.peek(feed)
        if event.audience not in (*status.served(page.serves_test_events), Audience.EXTRA):
            return f"No client sees this event: this node serves no {event.audience} events."
        if (event.position or 0) <= page.floor:
            return "No client sees this event any more, since it is past the feed's retention."
        if event.audience == Audience.EXTRA:
            return "Only clients that ask for extra events, as include=record does."
        return (
            "Only clients of the scopes that it left."
            if event.scoped_only
            else "Clients of its feed."
        )

    def context(self, event: Event) -> str:
        position = event.position or 0
        if (found := contexts.of_positions(event.feed, [position]).get(position)) is None:
            return "No write is known to have caused it."
        return verbatim(to_exact_json(found, orjson.OPT_INDENT_2).decode() if found else "")

    @admin.display(description="content")
    def as_served(self, event: Event) -> str:
        text = f"[{event.payload}]"
        if feed := registry.get(event.feed):
            text = feed.view(feed=feed).items([(event.position or 0, event.payload)])
        return verbatim(to_exact_json(exact_json.loads(text)[0], orjson.OPT_INDENT_2).decode())

    def buttons(self, request: HttpRequest, record: Any = None) -> list[tuple[str, str]]:
        pages = [("Status", "admin:changes_status"), ("Look up a cursor", "admin:changes_cursor")]
        links = [(label, reverse(route)) for label, route in pages]
        return super().buttons(request, record) if record else links

    def get_urls(self) -> list[URLPattern]:
        return [
            path("status/", self.admin_site.admin_view(self.status_view), name="changes_status"),
            path("cursor/", self.admin_site.admin_view(self.cursor_view), name="changes_cursor"),
            *super().get_urls(),
        ]

    def status_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self.page(request, "admin/changes/status.html", "Status", **dashboard(request))

    def cursor_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        text = request.GET.get("cursor", "")
        found = look_up(text) if text.strip() else None
        facts = [(label, self.show(request, it)) for label, it in found.facts] if found else []
        context = {"text": text, "found": found, "facts": facts}
        return self.page(request, "admin/changes/cursor.html", "Look up a cursor", **context)
