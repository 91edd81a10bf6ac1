"""Which record an event belongs to in the admin, and which events belong to a record."""

import re
from collections.abc import Collection
from typing import Any

from django.apps import apps
from django.db.models import Model, Q, QuerySet
from django.db.models.lookups import Exact

from changes.admin.markup import Link
from changes.feeds import registry
from changes.log.erasure import label_of
from changes.models import UID_START, UID_START_LENGTH, Event
from changes.pipeline.answers import record_id_of
from changes.pipeline.events import fit_id

MOST_CHILDREN = 20
QUOTES = "\"'`\u2018\u2019\u201c\u201d"
# A record as pages and commands name it, and as an event's JSON does.
NAMED = re.compile(r"\b(\w+\.\w+)(?:#\d+)?(?:\W+id\W*:|[\s:])\s*(.+)", re.DOTALL)


def ids_in(text: str) -> set[str]:
    """The ids that pasted text may stand for: itself, or the last part in quotes."""
    bare = text.strip().rstrip(",.;} ")
    last = re.split(f"[{QUOTES}]", bare.rstrip(QUOTES))[-1]
    return {text, bare.strip(QUOTES), last} - {""}


def record_named(text: str) -> tuple[str, set[str]] | None:
    """The model's label and the possible ids in text such as `shop.order 1`."""
    match = NAMED.search(text)
    return (label_of(match[1]), ids_in(match[2])) if match else None


def record_events_link(text: str, feed: str, label: str, id: str) -> Link:
    return Link(text, Event, query={"feed": feed, "q": f"{label} {id}"})


def event_link(feed: str, uid: str) -> Link | str:
    """Only the id, if the event has been pruned."""
    found = with_uid(uid).filter(feed=feed).values_list("pk", flat=True).first() if uid else None
    return Link(uid, Event, found) if found else uid


def with_uid(uid: str) -> QuerySet[Event]:
    # By range, since with `=` SQLite skips the index.
    return Event.objects.filter(Exact(UID_START, uid[:UID_START_LENGTH]), uid__range=(uid, uid))


def record_link(site: Any, feed: str, type: str, id: str) -> Link | str:
    return record_of(site, Event(feed=feed, record_type=type, record_id=id))


def record_of(site: Any, event: Event) -> Link | str:
    text = f"{event.record_type} {event.record_id}"
    feed = registry.get(event.feed)
    for source, record in feed.records_of(event) if feed else ():
        if lookup := _children(site).get(source.model):
            field, key = lookup.split("__")
            parent = getattr(record, field)
            text += f", of the {parent._meta.verbose_name} {getattr(parent, key)}"
            return Link(text, type(parent), parent.pk)
        return Link(text, source.model, record.pk)
    return text


def events_of(site: Any, id: str) -> list[Q]:
    return [Q(record_id=fit_id(id)), *events_of_children(site, [id])]


def events_of_children(site: Any, ids: Collection[str]) -> list[Q]:
    """Conditions for the events of these records' children: one per child, to use the index."""
    children = _children(site)
    return [
        Q(record_id=record_id_of(source, child), record_type=source.label)
        for feed in registry.values()
        for source in feed.sources
        if (lookup := children.get(source.model))
        for child in source.records().filter(**{f"{lookup}__in": ids})[:MOST_CHILDREN]
    ]


def _children(site: Any) -> dict[type[Model], str]:
    return {
        model: lookup
        for admin in map(site.get_model_admin, filter(site.is_registered, apps.get_models()))
        for model, lookup in getattr(admin, "event_children", {}).items()
    }
