from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db.models import Count, Q, QuerySet, Subquery
from django.http import HttpRequest

from changes.admin.event_filters import FeedFilter
from changes.admin.event_records import record_events_link, record_link, record_named
from changes.admin.gone_page import TransientAdmin
from changes.admin.markup import Link, Table, moment, short, verbatim
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Part, Verb
from changes.capture import keys
from changes.feeds import Source, registry
from changes.log import outages, retries, status
from changes.models import HeldRecord, OutboxRow
from changes.pipeline import holds
from changes.pipeline.answers import record_id_of
from changes.utils.attempts import attempt
from changes.utils.text import many
from changes.utils.times import time_of

DELETIONS = "A deletion for each record, and a creation when one of its retries succeeds."
EPOCH = "A new epoch, so all must resync. Each held write is dropped if it fails once more."
# Giving up may start an epoch.
MAY_GIVE_UP = "change_heldrecord rotate_epoch"


@admin.register(HeldRecord)
class HeldRecordAdmin(TransientAdmin):
    list_display = ("record", "short_error", "feed", "held_since", "readers")
    fields = ("feed", "its_record", "whole_error", "held_since", "writes", "due", "readers")
    list_filter = (FeedFilter,)
    search_fields = ("source", "row_id", "error")
    search_help_text = "A key, or part of a model's name or an error."
    ordering = ("-since", "-pk")
    order_in_words = "last held first"
    gone_title = "No longer held"
    why_gone = "It has left the list, as a record does once it is described or dropped."

    def whole_matches(self, term: Term) -> list[Q]:
        named = record_named(term.text)
        return [Q(source__startswith=named[0], row_id__in=named[1])] if named else []

    def older_than(self, key: str) -> Q:
        return ~self.as_new_as(int(key))

    def as_new_as(self, key: Any) -> Q:
        since = Subquery(HeldRecord.objects.filter(pk=key).values("since")[:1])
        return Q(since__gt=since) | Q(since=since, pk__gte=key)

    def record(self, held: HeldRecord) -> str:
        return short(str(held))

    @admin.display(description="record")
    def its_record(self, held: HeldRecord) -> list[Link | str]:
        sources = registry[held.feed].sources if held.feed in registry else []
        source = next((it for it in sources if it.name == held.source), None)
        return self.links(source, held.row_id) if source else [str(held)]

    def links(self, source: Source, row_id: str) -> list[Link | str]:
        """To the record and to its events. A deleted row's `track(key=)` is not known."""
        key, feed = keys.parse(source.model, row_id), source.feed.name
        where = dict(zip(keys.columns(source.model), key or (), strict=False))
        id = attempt(lambda: record_id_of(source, source.records().get(**where)), "") if key else ""
        if not (id or source.key == "pk"):
            return [f"{source.name} {row_id}"]
        return [
            record_link(self.admin_site, feed, source.label, id or row_id),
            record_events_link("Its events", feed, source.label, id or row_id),
        ]

    def links_after(self, last: LogEntry) -> list[Link | str]:
        return self.links(*held) if (held := _held_in(last)) else []

    @admin.display(description="error")
    def short_error(self, held: HeldRecord) -> str:
        return short(held.error)

    @admin.display(description="error")
    def whole_error(self, held: HeldRecord) -> str:
        return verbatim(held.error)

    def held_since(self, held: HeldRecord) -> str:
        return moment(time_of(held.since))

    @admin.display(description="held writes")
    def writes(self, held: HeldRecord) -> int:
        return status.count(OutboxRow.objects.filter(feed=held.feed, held_by=held.pk))

    @admin.display(description="next retry")
    def due(self, held: HeldRecord) -> str:
        return moment(time_of(held.retry_at))

    def readers(self, held: HeldRecord) -> str:
        if not held.given_up_through:
            return "Not told yet"
        has_snapshot = held.feed in registry and registry[held.feed].snapshot
        return "It has left the snapshot" if has_snapshot else "Told to resync"

    @Verb("Retry now", when=lambda held: True, many=True)
    def retry(self, request: HttpRequest, records: list[HeldRecord]) -> Done:
        """Each is tried again at once, and leaves the list if it can be described."""
        return _retry(_among(records))

    @Verb("Retry all now")
    def retry_all(self, request: HttpRequest) -> Done:
        """Every held record is tried again at once. Each that can be described leaves the list."""
        return _retry(HeldRecord.objects.all())

    @Verb(
        "Give up",
        when=lambda held: held.feed in registry and not held.given_up_through,
        many=True,
        preview=lambda admin, records: _consequences(_among(records)),
        permissions=MAY_GIVE_UP,
        atomic=False,
    )
    def give_up(self, request: HttpRequest, records: list[HeldRecord]) -> Done:
        """Readers are told now, and no longer keep what they have."""
        return _give_up(request, _among(records))

    @Verb(
        "Give up on all",
        preview=lambda admin: _consequences(HeldRecord.objects.all()),
        permissions=MAY_GIVE_UP,
        atomic=False,
    )
    def give_up_all(self, request: HttpRequest) -> Done:
        """Readers are told now of every held record, and no longer keep what they have."""
        return _give_up(request, HeldRecord.objects.all())


def _held_in(entry: LogEntry) -> tuple[Source, str] | None:
    """The source and row id in a log entry's name. Its `object_id` is only a digest of them."""
    with suppress(SyntaxError, ValueError):
        row_id = literal_eval(entry.object_repr.partition(" ")[2])
        for source in (it for feed in registry.values() for it in feed.sources):
            if str(holds.id_of(source, row_id)) == entry.object_id:
                return source, row_id
    return None


def _among(records: list[HeldRecord]) -> QuerySet[HeldRecord]:
    return HeldRecord.objects.filter(pk__in=[it.pk for it in records])


def _consequences(records: QuerySet[HeldRecord]) -> Iterator[Part]:
    untold = records.filter(given_up_through=None, feed__in=list(registry))
    counts = dict(untold.values_list("feed").annotate(Count("pk")).order_by("feed"))
    # Not in the table, since a row that changes has to be confirmed again.
    yield f"This gives up {many(sum(counts.values()), 'record')}."
    if rows := [(name, DELETIONS if registry[name].snapshot else EPOCH) for name in counts]:
        yield Table("What readers get", ("Feed", "Effect"), rows)


def _give_up(request: HttpRequest, records: QuerySet[HeldRecord]) -> Done:
    operator = request.user.get_username()
    count = sum(outages.give_up(feed, records, operator) for feed in registry.values())
    return Done(f"Gave up on {many(count, 'record')}.", changed=bool(count))


def _retry(records: QuerySet[HeldRecord]) -> Done:
    return Done(f"{many(retries.make_due(records), 'record')} will be retried in a moment.")
