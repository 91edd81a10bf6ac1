from itertools import product
from typing import Any

import orjson
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from changes.admin import event_filters as filters
from changes.admin.cursor_lookup import cursor_status
from changes.admin.dashboard import dashboard
from changes.admin.markup import admin_url, search_link, verbatim
from changes.admin.verbs import VerbAdmin
from changes.errors import Refusal
from changes.feeds import registry
from changes.log import status
from changes.models import Audience, Event
from changes.tracking.describing import fit


@admin.register(Event)
class EventAdmin(VerbAdmin):
    list_display = ("type", "subject", "occurred_at", "feed", "audience")
    list_filter = (
        filters.FeedFilter,
        filters.TypeFilter,
        filters.AudienceFilter,
        filters.TimeFilter,
    )
    search_fields = ("uid", "record_id", "subject")
    search_help_text = "A whole event id, record id or subject."
    fields = (
        "uid",
        "feed",
        "type",
        "audience",
        "scoped_only",
        "occurred_at",
        "position",
        "record",
        "about",
        "as_served",
    )
    page_key = "position"

    def search(self, records: QuerySet[Event], term: str) -> QuerySet[Event]:
        # `newest` asks each index in turn.
        return records

    def newest(self, request: HttpRequest, records: QuerySet[Event]) -> list[Event]:
        """Merges one index range for each combination, so no filter can cause a scan."""
        given = request.GET
        choices: list[list[tuple[str, str]]] = [[("feed", name) for name in filters.feed_names()]]
        if term := fit(given.get("q", "").strip()):
            choices.append([*product(self.search_fields, [term]), ("subject", term.lower())])
        elif given.get("type") or given.get("audience"):
            choices.append([("type", type) for type in filters.event_types()])
            choices.append([("audience", audience) for audience in Audience.values])

        found: set[tuple[Any, int]] = set()
        numbered = records.filter(position__isnull=False).values_list("position", "pk")
        for combination in product(*choices):
            if all(given.get(name) in (None, "", value) for name, value in combination):
                found.update(numbered.filter(**dict(combination))[: self.list_per_page])
        # Feeds can share a position, and the next page starts below it.
        last = min(sorted(found, reverse=True)[: self.list_per_page], default=(0, 0))[0]
        events = Event.objects.filter(pk__in=[pk for position, pk in found if position >= last])
        return sorted(events, key=lambda event: (-(event.position or 0), event.feed))

    def record(self, event: Event) -> str:
        text = f"{event.record_type} {event.record_id}"
        for source in getattr(registry.get(event.feed), "sources", ()):
            if source.label == event.record_type:
                record = source.records().filter(**{source.key: event.record_id}).first()
                if url := admin_url(record):
                    return format_html('<a href="{}">{}</a>', url, text)
        return text

    @admin.display(description="subject")
    def about(self, event: Event) -> str:
        return search_link("changes_event", event.subject, event.subject) if event.subject else "-"

    @admin.display(description="as a client sees it")
    def as_served(self, event: Event) -> str:
        if event.audience == Audience.PRIVATE or not (feed := registry.get(event.feed)):
            return "No client sees this event."
        [item] = orjson.loads(feed.view(feed=feed).items([(event.position or 0, event.payload)]))
        return verbatim(orjson.dumps(item, option=orjson.OPT_INDENT_2).decode())

    def buttons(self, request: HttpRequest, record: Any = None) -> list[tuple[str, str]]:
        pages = [("Status", "admin:changes_status"), ("Look up a cursor", "admin:changes_cursor")]
        return [] if record else [(label, reverse(route)) for label, route in pages]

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
        context: dict[str, Any] = {"most_counted": status.MOST_COUNTED}
        if text := request.GET.get("cursor"):
            try:
                context["found"] = cursor_status(text)
            except Refusal:
                context["invalid"] = True
        return self.page(
            request, "admin/changes/cursor.html", "Look up a cursor", text=text, **context
        )
