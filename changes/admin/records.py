"""Read-only pages for records, with links only where the user may go."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar

from django.contrib import admin
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.utils import (
    display_for_field,
    display_for_value,
    label_for_field,
    lookup_field,
    quote,
    unquote,
)
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db.models import DateTimeField, Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.text import capfirst

from changes.admin.lists import BEFORE, ListAdmin, first_keys
from changes.admin.markup import Link, Table, counted, moment, short
from changes.log.status import count

# Django's name for the query of the list that the user came from.
FILTERS = "_changelist_filters"
MOST_RELATED = 10


class RecordAdmin(ListAdmin):
    actions = None
    fields: ClassVar[Any] = ()
    history_title = "What operators have confirmed for this record"
    history_headings: Sequence[str] = ("Time", "By", "What")
    # Tracked models with no admin pages, whose events are listed under a record of this model. Each
    # maps to its lookup of that record's id, such as "order__number".
    event_children: ClassVar[Mapping[type[Model], str]] = {}

    class Media:
        css = {"all": ("changes/admin.css",)}  # noqa: RUF012
        js = ("changes/admin.js",)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def caption(self, record: Any) -> str:
        """The record's name in titles and links."""
        return str(record)

    def related(self, request: HttpRequest, record: Any) -> Iterable[Table | None]:
        return ()

    def buttons(self, request: HttpRequest, record: Any = None) -> list[tuple[str, str]]:
        return []

    def history(self, record: Any) -> QuerySet[Any]:
        kind = ContentType.objects.get_for_model(record)
        return LogEntry.objects.filter(content_type=kind, object_id=str(record.pk))

    def add_history(self, request: HttpRequest, record: Model, what: str) -> None:
        """Log under the concrete model, unlike Django, so that proxies share one history."""
        LogEntry.objects.create(
            user_id=request.user.pk,  # type: ignore[misc]
            content_type=ContentType.objects.get_for_model(record),
            object_id=str(record.pk),
            object_repr=str(record)[:200],
            action_flag=CHANGE,
            change_message=what,
        )

    def history_row(self, entry: Any) -> Sequence[Any]:
        return entry.action_time, entry.user.get_username(), entry.get_change_message()

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        return None if "\0" in object_id else super().get_object(request, object_id, from_field)

    def find(self, request: HttpRequest, object_id: str) -> Any:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if (record := self.get_object(request, unquote(object_id))) is None:
            raise Http404
        return record

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        """Django's own columns show a time in another format, and do not name its zone."""
        times = {it.name: it for it in self.opts.fields if isinstance(it, DateTimeField)}
        columns = super().get_list_display(request)
        return [_time_column(times[it]) if it in times else it for it in columns]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = capfirst(self.opts.verbose_name_plural)
        return super().changelist_view(request, {"title": title, "buttons": self.buttons(request)})

    def change_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if request.method not in ("GET", "HEAD"):
            raise PermissionDenied
        record = self.find(request, object_id)
        names: Any = self.get_fields(request, record)
        context = {
            "fields": [(it, self.label(it), self.cell(request, record, it)) for it in names],
            "tables": [self.shown(request, it) for it in self.related(request, record) if it],
            "buttons": self.buttons(request, record),
        }
        return self.page(request, "admin/changes/record.html", self.name_of(record), **context)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        entries = self.history(record := self.find(request, object_id)).order_by("-pk")
        if (before := request.GET.get(BEFORE, "")[:18]).isdecimal():
            entries = entries.filter(pk__lt=int(before))
        found, most = list(entries[: self.list_per_page + 1]), self.list_per_page
        table = Table(
            self.history_title, self.history_headings, [*map(self.history_row, found[:most])]
        )
        context = {
            "record": self.show(request, record),
            "tables": [self.shown(request, table)],
            "older": found[most:] and f"?{BEFORE}={found[most - 1].pk}",
        }
        return self.page(request, "admin/changes/history.html", "History", **context)

    def listing(
        self, request: HttpRequest, noun: str, records: QuerySet[Any], **query: str
    ) -> Table | None:
        """A table of the newest `records`, with a link to their own list, filtered by `query`.

        `query` must name a filter: a search would also match records that mention the value.
        """
        other: Any = self.admin_site.get_model_admin(records.model)
        if not other.has_view_permission(request):
            return None
        first, *rest = other.list_display
        shown = records.select_related(*other.list_select_related).order_by(*other.ordering)
        rows = [
            [Link(other.cell(request, it, first), records.model, it.pk)]
            + [other.cell(request, it, name) for name in rest]
            for it in shown.filter(pk__in=first_keys(shown, MOST_RELATED))
        ]
        more = Link("Show them in their list", records.model, query=query) if rows else ""
        return Table(
            counted(count(records), noun), [*map(other.label, other.list_display)], rows, more
        )

    def route(self, name: str) -> str:
        return f"{self.admin_site.name}:{self.opts.app_label}_{self.opts.model_name}_{name}"

    def label(self, name: str) -> str:
        return capfirst(str(label_for_field(name, self.model, self)))

    def cell(self, request: HttpRequest, record: Model, name: str) -> Any:
        field, _, value = lookup_field(name, record, self)
        is_plain = field and not (field.is_relation or isinstance(value, datetime))
        return (
            display_for_field(value, field, "-")
            if field and is_plain
            else self.show(request, value)
        )

    def name_of(self, record: Model) -> str:
        other: Any = self.admin_site.get_model_admin(type(record))
        return short(other.caption(record))

    def url_of(self, request: HttpRequest, link: Link) -> str | None:
        site, opts = self.admin_site, link.model._meta
        if not (
            site.is_registered(link.model)
            and site.get_model_admin(link.model).has_view_permission(request)
        ):
            return None
        route = f"{site.name}:{opts.app_label}_{opts.model_name}"
        if link.pk is not None:
            return reverse(f"{route}_change", args=[quote(link.pk)])
        return reverse(f"{route}_changelist") + (f"?{urlencode(link.query)}" if link.query else "")

    def list_url(self, request: HttpRequest) -> str | None:
        """The list's URL, with the filters that it had when the user left it."""
        url, filters = self.url_of(request, Link("", self.model)), request.GET.get(FILTERS)
        return f"{url}?{filters}" if url and filters else url

    def show(self, request: HttpRequest, value: Any) -> Any:
        match value:
            case Model():
                return self.show(request, Link(self.name_of(value), type(value), value.pk))
            case Link():
                url = self.url_of(request, value)
                return format_html('<a href="{}">{}</a>', url, value.text) if url else value.text
            case list():
                return (
                    format_html_join(
                        "", "<div>{}</div>", ([self.show(request, it)] for it in value)
                    )
                    or "-"
                )
            case datetime():
                return moment(value)
            case str() if value:
                return value
        return display_for_value(value, "-", boolean=isinstance(value, bool))

    def shown(self, request: HttpRequest, table: Table) -> Table:
        rows = [[self.show(request, cell) for cell in row] for row in table.rows]
        return Table(
            table.title, table.headings, rows, table.footer and self.show(request, table.footer)
        )

    def page(self, request: HttpRequest, template: str, title: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        common = {"title": title, "opts": self.opts, "media": self.media, "subtitle": None}
        common["list_url"] = self.list_url(request)
        return TemplateResponse(
            request, template, self.admin_site.each_context(request) | common | context
        )


def _time_column(field: Any) -> Callable[[Model], str | None]:
    @admin.display(description=field.verbose_name)
    def column(record: Model) -> str | None:
        return moment(at) if (at := getattr(record, field.name)) else None

    column.__name__ = field.name
    return column
