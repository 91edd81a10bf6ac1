"""The failed deliveries of handlers and mirrors."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

import orjson
from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest

from changes.admin import subscription_text as wording
from changes.admin.event_records import event_link, record_link, record_named
from changes.admin.gone_page import TransientAdmin
from changes.admin.markup import Link, short, verbatim
from changes.admin.search_terms import Term
from changes.admin.subscription_pages import outcome
from changes.admin.verb_declaration import Done, Verb
from changes.client import exact_json
from changes.subscriptions import failed_deliveries
from changes.subscriptions.models import FailedDelivery, Subscription
from changes.utils.text import many


class SubscriptionFilter(admin.SimpleListFilter):
    title = parameter_name = "subscription"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(it, it) for it in Subscription.objects.order_by("pk").values_list("pk", flat=True)]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(subscription=self.value()) if self.value() else queryset


def _can_retry(it: FailedDelivery) -> bool:
    return it.retry_at is not None and it.subscription.state in ("active", "failing")


@admin.register(FailedDelivery)
class FailedDeliveryAdmin(TransientAdmin):
    list_display = ("named", "short_error", "subscription", "due")
    fields = (
        "subscription",
        "its_event",
        "record",
        "whole_error",
        "failures",
        "began",
        "due",
        "content",
    )
    list_filter = (SubscriptionFilter,)
    list_select_related = ("subscription",)
    search_fields = ("event_uid", "record_id", "error")
    search_help_text = "Part of an event's id, a record's key or an error."
    gone_title = "No longer failing"
    why_gone = "It has left the list, as an event does once it is delivered or discarded."

    def whole_matches(self, term: Term) -> list[Q]:
        named = record_named(term.text)
        return [Q(record_type=named[0], record_id__in=named[1])] if named else []

    @admin.display(description="event and record")
    def named(self, it: FailedDelivery) -> str:
        record = "an order to resync" if it.is_resync else f"{it.record_type} {short(it.record_id)}"
        return f"{it.event_uid}: {record}" if it.event_uid else record

    @admin.display(description="event")
    def its_event(self, it: FailedDelivery) -> Link | str:
        return event_link(it.feed, it.event_uid)

    def record(self, it: FailedDelivery) -> Link | str:
        return (
            ""
            if it.is_resync
            else record_link(self.admin_site, it.feed, it.record_type, it.record_id)
        )

    @admin.display(description="error")
    def short_error(self, it: FailedDelivery) -> str:
        return short(it.error) or "-"

    @admin.display(description="error")
    def whole_error(self, it: FailedDelivery) -> str:
        return verbatim(it.error)

    @admin.display(description="since")
    def began(self, it: FailedDelivery) -> str:
        return wording.moment_of(it.since)

    @admin.display(description="next retry")
    def due(self, it: FailedDelivery) -> str:
        if it.retry_at is None:
            return "After its record's earlier event"
        if it.subscription.paused or it.subscription.obstacle:
            return "When its subscription runs again"
        return wording.moment_of(it.retry_at) if it.retry_at else "Now"

    def content(self, it: FailedDelivery) -> str:
        if not it.event:
            return "A retry sends the record as it is then."
        return verbatim(exact_json.dumps(exact_json.loads(it.event), orjson.OPT_INDENT_2).decode())

    @Verb("Retry", when=_can_retry, many=True, atomic=False)
    def retry(self, request: HttpRequest, records: list[FailedDelivery]) -> Done:
        """upkeep tries each again at once."""
        count = sum(failed_deliveries.retry(row, ids) for row, ids in _by_subscription(records))
        return outcome(f"{many(count, 'event')} will be retried.")

    @Verb("Discard", when=lambda it: not it.is_resync, many=True, atomic=False)
    def discard(self, request: HttpRequest, records: list[FailedDelivery]) -> Done:
        """It is never delivered, and its subscription's page records that.

        A handler then gets the record's later events. A mirror's copy of the record stays wrong
        until the record is next changed.
        """
        by = request.user.get_username()
        names = [failed_deliveries.discard(*it, by) for it in _by_subscription(records)]
        return Done(f"Discarded {many(sum(map(len, names)), 'event')}.")


def _by_subscription(records: list[FailedDelivery]) -> Iterator[tuple[Subscription, list[int]]]:
    ordered = sorted(records, key=attrgetter("subscription_id"))
    for row, group in groupby(ordered, attrgetter("subscription")):
        yield row, [it.pk for it in group]
