"""The verb on an event's page that forgets its record."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.http import HttpRequest

from changes.admin.event_records import record_events_link
from changes.admin.markup import Table
from changes.admin.verb_declaration import Done, Part, Verb
from changes.admin.verbs import VerbAdmin
from changes.errors import Refusal
from changes.feeds import registry
from changes.log import admin_log, erasure, reading
from changes.log.erasure import Record
from changes.models import Event
from changes.recovery import witness
from changes.utils.text import many

BACKLOG_SECONDS = 3


class Check(NamedTuple):
    # Empty if the record can be forgotten.
    why_not: str = ""
    # How many entries of the admin's log that would change.
    log_entries: int = 0


class ForgettingAdmin(VerbAdmin):
    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        """Only for a user who may forget, since the check calls the describe function."""
        return [it for it in self.fields if it != "forgetting" or "forget" in self.allowed(request)]

    def to_forget(self, event: Event) -> Iterable[Part]:
        record, entries = _record_of(event), _checked(event).log_entries
        text = f"The events of {record} in the feed {event.feed}"
        yield record_events_link(text, event.feed, record.label, record.id)
        if others := erasure.other_feeds(record):
            yield f"These feeds have events of it too, which stay: {', '.join(others)}."
        if warning := witness.why_takebacks_may_be_lost():
            yield warning
        if entries:
            yield f"Names are erased from {many(entries, 'action')} in the admin's log."
        kinds = Counter((it.type, it.audience) for it in erasure.unerased(record))
        rows = [(*kind, count) for kind, count in sorted(kinds.items())]
        yield Table("To be erased", ("Type", "Audience", "Events"), rows)

    @Verb(
        "Forget its record",
        when=lambda event: not _checked(event).why_not,
        permissions="forget_record",
        preview=to_forget,
        atomic=False,
    )
    def forget(self, request: HttpRequest, event: Event) -> Done:
        """The data and subject of all this record's events are erased for good.

        The events keep their places and the record's key. Readers who are past them are not told.
        """
        count = erasure.forget_record(record := _record_of(event), BACKLOG_SECONDS)
        return Done(f"Erased {many(count, 'event')} of {record}.")

    def standing(self, event: Event) -> str:
        return _checked(event).why_not

    def forgetting(self, event: Event) -> str:
        return _checked(event).why_not or "No reader can see its record, so it can be forgotten."


def _record_of(event: Event) -> Record:
    return Record(registry[event.feed], event.record_type, event.record_id)


def _checked(event: Event) -> Check:
    """Kept on the instance, since one page asks several times."""
    if "forgetting_check" not in vars(event):
        vars(event)["forgetting_check"] = _check(event)
    check: Check = vars(event)["forgetting_check"]
    return check


def _check(event: Event) -> Check:
    if event.feed not in registry:
        return Check(f"The feed {event.feed} is no longer declared.")
    record = _record_of(event)
    reading.catch_up(record.feed)
    try:
        # First, since this is quick, and refuses any record of a feed whose format needs the data.
        has_text = any(erasure.unerased(record))
        entries = admin_log.erased_entries(record.label, record.id, erasure.check(record))
    except Refusal as refusal:
        return Check(refusal.message)
    if not (has_text or entries):
        return Check(f"{record} has been forgotten, and nothing is left to erase.")
    return Check(log_entries=len(entries))
