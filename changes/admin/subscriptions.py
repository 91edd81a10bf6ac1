"""One list of functions, mirrors and webhooks, and their section of the status page."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import quote
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html

from changes.admin import subscription_text as wording
from changes.admin.lists import BEFORE, Rows
from changes.admin.markup import Link, Table, many, short
from changes.admin.search_terms import Term
from changes.admin.subscription_pages import SubscriptionPages
from changes.admin.verb_declaration import Done, Verb
from changes.recovery import identity
from changes.subscriptions import actions
from changes.subscriptions.models import (
    UNDECLARED,
    BaseSubscription,
    Subscription,
    tables,
    with_identities,
)

MOST_ON_STATUS_PAGE = 10


@admin.register(Subscription)
class SubscriptionAdmin(SubscriptionPages):
    list_display = ("link", "sort", "feed", "part", "condition", "behind", "error")
    list_display_links = None
    # Functions and mirrors are declared in code, so there are few, and all fit on the first page.
    list_per_page = 1000
    search_fields = ("id", "feed", "destination")
    search_help_text = "Part of a name, a feed, a destination or a webhook's URL."
    ordering = ("pk",)
    order_in_words = "functions and mirrors first"
    fields = ("id", "sort", "goes_to", *SubscriptionPages.fields)

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        """List functions and mirrors on the first page, then webhooks, which alone are paged."""
        rows = Rows([]) if BEFORE in request.GET else super().rows(request, records, older, term)
        for pages in _visible_pages(request):
            if pages.model is not Subscription:
                more = pages.rows(request, pages.get_queryset(request).filter(older), older, term)
                rows = Rows([*rows.found, *more.found], more.older, more.remark)
        return rows

    @admin.display(description="name")
    def link(self, row: BaseSubscription) -> str:
        pages: Any = self.admin_site.get_model_admin(type(row))
        url = reverse(pages.route("change"), args=[quote(row.pk)])
        return format_html('<a href="{}">{}</a>', url, short(pages.caption(row)))

    @admin.display(description="kind")
    def sort(self, row: BaseSubscription) -> str:
        return str(row.kind).capitalize()

    @admin.display(description="target")
    def goes_to(self, row: BaseSubscription) -> str:
        return row.target

    @Verb("Remove", when=lambda row: row.obstacle == UNDECLARED)
    def remove(self, request: HttpRequest, row: Subscription) -> Done:
        """Its place is deleted. If its declaration comes back, it begins as a new one does."""
        actions.remove(row)
        return Done(f"Removed the {row.kind} {row}.")


def _visible_pages(request: HttpRequest) -> list[Any]:
    registered = [admin.site.get_model_admin(it) for it in tables() if admin.site.is_registered(it)]
    return [pages for pages in registered if pages.has_view_permission(request)]


def status_section(request: HttpRequest) -> str:
    """An HTML table of the subscriptions that are not active, most failures first."""
    if not (visible := {pages.model: pages for pages in _visible_pages(request)}):
        return ""
    is_active = Q(failures=0, paused="", identity__in=identity.accepted())
    troubled = [table.objects.exclude(is_active & table.runnable()) for table in visible]
    found = [row for it in troubled for row in it.order_by("-failures", "pk")[:MOST_ON_STATUS_PAGE]]
    if not found:
        return ""
    rows = []
    for row in with_identities(sorted(found, key=lambda it: -it.failures)[:MOST_ON_STATUS_PAGE]):
        pages = visible[type(row)]
        link = Link(short(pages.caption(row)), type(row), row.pk)
        rows.append((link, row.kind.capitalize(), wording.outlook(row), pages.error(row)))
    first = next(iter(visible))
    table = Table(
        f"{many(sum(it.count() for it in troubled), 'subscription')} failing or stopped",
        ("Name", "Kind", "State", "Present error"),
        rows,
        Link(f"All {first._meta.verbose_name_plural}", first),
    )
    return render_to_string("admin/changes/tables.html", {"tables": [pages.shown(request, table)]})
