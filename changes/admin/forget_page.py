"""The verb on an event's page that forgets its record."""

from collections.abc import Iterable

from django.db.models import Count
from django.http import HttpRequest

from changes.admin.markup import Link, Table, many
from changes.admin.verb_declaration import Done, Part, Verb
from changes.admin.verbs import VerbAdmin
from changes.errors import Refusal
from changes.feeds import registry
from changes.log import erasure, reading
from changes.log.erasure import Record
from changes.models import Event
from changes.recovery import witness

BACKLOG_SECONDS = 3


class ForgettingAdmin(VerbAdmin):
    def to_forget(self, event: Event) -> Iterable[Part]:
        record = _record_of(event)
        reading.catch_up(record.feed)
        try:
            erasure.check(record)
        except Refusal as refusal:
            yield f"This would be refused. {refusal}"
            return
        query = {"feed": event.feed, "record": record.id}
        yield Link(f"The events of {record} in the feed {event.feed}", Event, query=query)
        if others := erasure.other_feeds(record):
            yield f"These feeds have events of it too, which stay: {', '.join(others)}."
        if warning := witness.why_takebacks_may_be_lost():
            yield warning
        kinds = record.events().values_list("type", "audience").annotate(Count("pk"))
        yield Table("To be erased", ("Type", "Audience", "Events"), sorted(kinds))

    @Verb(
        "Forget its record",
        when=lambda event: event.feed in registry,
        permissions="forget_record",
        preview=to_forget,
        atomic=False,
    )
    def forget(self, request: HttpRequest, event: Event) -> Done:
        """The data and subject of all this record's events are erased for good.

        The events keep their places and the record's key. Readers who are past them are not told.
        """
        count = erasure.forget_record(record := _record_of(event), BACKLOG_SECONDS)
        return Done(f"Erased {many(count, 'event')} of {record}.", changed=bool(count))


def _record_of(event: Event) -> Record:
    return Record(registry[event.feed], event.record_type, event.record_id)
