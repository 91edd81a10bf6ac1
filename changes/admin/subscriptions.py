"""One list of functions, handlers, mirrors and webhooks, and the pages of the first three."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import quote
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html

from changes.admin import subscription_text as wording
from changes.admin.event_records import record_link
from changes.admin.lists import BEFORE, Rows
from changes.admin.markup import Table, short
from changes.admin.search_terms import Term
from changes.admin.subscription_pages import SubscriptionPages, outcome
from changes.admin.verb_declaration import Done, Verb, unless_refused
from changes.subscriptions import actions, check_requests, check_results
from changes.subscriptions.check_requests import check_requestable
from changes.subscriptions.models import UNDECLARED, BaseSubscription, Subscription, tables

PROBLEMS = {
    "missing": "Missing from the copy",
    "extra": "In the copy, but not in the feed",
    "different": "Different in the copy",
    "outdated": "Outdated in the feed",
    "undescribed": "The feed's function fails for it",
}


@admin.register(Subscription)
class SubscriptionAdmin(SubscriptionPages):
    list_display = ("link", "condition", "behind", "error", "sort", "feed", "part")
    list_display_links = None
    # Functions and mirrors are declared in code, so there are few, and all fit on the first page.
    list_per_page = 1000
    search_fields = ("id", "feed", "destination")
    search_help_text = "Part of a name, a feed, a destination or a webhook's URL."
    ordering = ("pk",)
    order_in_words = "functions and mirrors first"
    fields = ("id", "sort", "goes_to", *SubscriptionPages.fields, "last_check")

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        """List functions and mirrors on the first page, then webhooks, which alone are paged."""
        rows = Rows([]) if BEFORE in request.GET else super().rows(request, records, older, term)
        for pages in visible_pages(request):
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

    def last_check(self, row: Subscription) -> list[str] | str:
        checks = check_results.of(row)
        return wording.checks(checks) if checks else "Only a mirror has a copy to check."

    def related(self, request: HttpRequest, row: Subscription) -> Iterable[Table]:
        if (checks := check_results.of(row)) and (last := checks.last) and last.differing:
            rows = [
                (record_link(self.admin_site, row.feed, type.partition("#")[0], id), PROBLEMS[it])
                for type, id, it in last.differing
            ]
            rest = last.differences - len(rows)
            title = f"What the last {checks.last_kind} found"
            yield Table(title, ("Record", "Problem"), rows, f"And {rest:,} more." * bool(rest))
        yield from super().related(request, row)

    @Verb("Check", when=unless_refused(partial(check_requestable, repair=False)))
    def check_copy(self, request: HttpRequest, row: Subscription) -> Done:
        """upkeep compares the copy with the feed, and the feed with your tables. It reads every
        record, and changes none. The mirror's page then shows the result.
        """
        check_requests.request(row, repair=False)
        return outcome(f"Requested a check of the mirror {row}.")

    @Verb("Repair", when=unless_refused(partial(check_requestable, repair=True)))
    def repair(self, request: HttpRequest, row: Subscription) -> Done:
        """upkeep checks the copy, writes each record that is missing or different, and deletes
        each that the feed lacks. It does so even if the mirror is paused.

        Where the feed itself is outdated, all its readers get the corrections.
        """
        check_requests.request(row, repair=True)
        return outcome(f"Requested a repair of the mirror {row}.")

    @Verb("Remove", when=lambda row: row.obstacle == UNDECLARED)
    def remove(self, request: HttpRequest, row: Subscription) -> Done:
        """Its place is deleted. If its declaration comes back, it begins as a new one does."""
        actions.remove(row)
        return Done(f"Removed the {row.kind} {row}.")


def visible_pages(request: HttpRequest) -> list[Any]:
    registered = [admin.site.get_model_admin(it) for it in tables() if admin.site.is_registered(it)]
    return [pages for pages in registered if pages.has_view_permission(request)]
