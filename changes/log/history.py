"""A record's stored events, each with its context and the values that it replaced."""

import time
from collections.abc import Sequence
from typing import Any

from django.db.models import Model, QuerySet

from changes.client import exact_json
from changes.errors import Refusal
from changes.feeds import Feed, concrete
from changes.log import contexts, numbering
from changes.log.erasure import record_of
from changes.models import Event
from changes.utils.json import differing_keys

# How long to spend on writes that are not yet events.
BACKLOG_SECONDS = 2


def history(feed: Feed, model: type[Model], key: object) -> list[dict[str, Any]]:
    return explained(feed, list(events_of(feed, model, key).order_by("position")))


def events_of(feed: Feed, model: type[Model], key: object) -> QuerySet[Event]:
    if key is None or isinstance(key, Model):
        raise Refusal("history needs the record's key.")
    deadline = time.monotonic() + BACKLOG_SECONDS
    while numbering.try_number(feed) and time.monotonic() < deadline:
        pass
    record = record_of(feed, concrete(model)._meta.label_lower, key)
    # A deletion for the scopes that a record has left is no change to the record.
    has_departures = not any(source.append_only for source in record.sources)
    return record.events().filter(scoped_only=False) if has_departures else record.events()


def explained(feed: Feed, events: Sequence[Event]) -> list[dict[str, Any]]:
    """One record's events, oldest first, as readers get them and with `context` and `previous`."""
    stored = [(it.position or 0, it.payload) for it in events]
    found: list[dict[str, Any]] = exact_json.loads(feed.view(feed=feed).items(stored))
    known = contexts.of_positions(feed.name, [position for position, _ in stored])
    # By source, since a feed may have one model several times.
    before: dict[str, Any] = {}
    for (position, _), event in zip(stored, found, strict=True):
        source = str(event.get("record"))
        old, new = before.get(source), None if event.get("erased") else event.get("data")
        differing = differing_keys(old, new) if type(old) is type(new) is dict else ()
        event["context"] = known.get(position) or {}
        event["previous"] = {name: old.get(name) for name in differing} if old else {}
        before[source] = new
    return found
