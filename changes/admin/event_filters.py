"""The event browser's filters. Django's own would scan the table for their choices."""

from datetime import UTC, datetime, timedelta
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Q, QuerySet
from django.db.models.lookups import GreaterThanOrEqual, LessThanOrEqual
from django.http import HttpRequest
from django.utils import timezone

from changes.admin.event_records import events_of
from changes.admin.markup import moment
from changes.log.status import event_types
from changes.models import BLOCK, BLOCK_BITS, HAS_SUBJECT, Audience, Event, Head
from changes.utils import sql
from changes.utils.times import DAY, HOUR, microseconds_of

SPANS = {"hour": HOUR, "day": DAY, "week": 7 * DAY, "month": 30 * DAY}


def feed_names() -> list[str]:
    return list(Head.objects.order_by("feed").values_list("feed", flat=True))


def before(position: int) -> Q:
    """Match earlier positions. The condition on `BLOCK` lets the `event_kind` index seek."""
    return Q(LessThanOrEqual(BLOCK, position >> BLOCK_BITS), position__lt=position)


def since(position: int) -> Q:
    return Q(GreaterThanOrEqual(BLOCK, position >> BLOCK_BITS), position__gte=position)


class ColumnFilter(admin.SimpleListFilter):
    def values(self) -> list[str]:
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, value) for value in self.values()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Event]) -> QuerySet[Event]:
        if not (value := self.value()):
            return queryset
        return queryset.filter(**{str(self.parameter_name): value})


class FeedFilter(ColumnFilter):
    title = parameter_name = "feed"
    values = staticmethod(feed_names)


class TypeFilter(ColumnFilter):
    title = parameter_name = "type"
    values = staticmethod(event_types)


class AudienceFilter(ColumnFilter):
    title = parameter_name = "audience"

    def values(self) -> list[str]:
        return Audience.values

    def queryset(self, request: HttpRequest, queryset: QuerySet[Event]) -> QuerySet[Event]:
        """Exclude the other audiences: given `=`, SQLite would search `event_kind` for an id."""
        others = [it for it in Audience.values if it != self.value()]
        return queryset.exclude(audience__in=others) if self.value() else queryset


class SubjectFilter(ColumnFilter):
    """Filters by subject. It is shown only after a link has turned it on."""

    title = parameter_name = "subject"

    def values(self) -> list[str]:
        return [value] if (value := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Event]) -> QuerySet[Event]:
        return queryset.filter(HAS_SUBJECT, subject=self.value())


class RecordFilter(SubjectFilter):
    title = parameter_name = "record"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        self.site = model_admin.admin_site
        return super().lookups(request, model_admin)

    def queryset(self, request: HttpRequest, queryset: QuerySet[Event]) -> QuerySet[Event]:
        return queryset.filter(Q(*events_of(self.site, str(self.value())), _connector=Q.OR))


class TimeFilter(admin.SimpleListFilter):
    """Filters by a recent span, a day or an hour, as a range of positions, which are times."""

    title = "time recorded"
    parameter_name = "time"
    template = "admin/changes/time_filter.html"

    def choices(self, changelist: Any) -> Any:
        # The date form must keep the list's other parameters.
        self.others = {name: it for name, it in changelist.params.items() if name != "time"}
        return super().choices(changelist)

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        choices = {span: f"Past {span}" for span in SPANS}
        self.zone = timezone.get_current_timezone_name()
        if (chosen := self.value()) and chosen not in SPANS:
            start = _period(chosen)[0]
            is_hour = "T" in chosen
            choices[chosen] = f"The hour from {moment(start)}" if is_hour else f"{start:%F %Z}"
        return list(choices.items())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Event]) -> QuerySet[Event]:
        if not (value := self.value()):
            return queryset
        if value in SPANS:
            return queryset.filter(since(sql.clock() - SPANS[value]))
        start, end = _period(value)
        return queryset.filter(since(microseconds_of(start)), before(microseconds_of(end)))


def _period(text: str) -> tuple[datetime, datetime]:
    """The start and end of a day or an hour, in the admin's zone unless `text` has an offset."""
    zone = timezone.get_current_timezone()
    try:
        start = datetime.fromisoformat(text)
        start = start.astimezone(zone) if start.tzinfo else start.replace(tzinfo=zone)
        # When the clocks change, a day is not 24 hours long, and an hour may come twice.
        if "T" in text:
            return start, start.astimezone(UTC) + timedelta(hours=1)
        return start, start + timedelta(days=1)
    except (OverflowError, ValueError):
        raise IncorrectLookupParameters from None
