"""Reads the contexts that events were stored with."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import orjson
from django.db.models import F

from changes.models import Context, Event
from changes.utils.among import AmongIntegers


def of_positions(feed: str, positions: Collection[int]) -> dict[int, dict[str, Any] | None]:
    """None for an event that no write caused. One that is no longer stored is left out."""
    events = Event.objects.filter(AmongIntegers(F("position"), tuple(positions)), feed=feed)
    rows: list[Any] = list(
        events.filter(position__isnull=False).values_list("position", "xact", "context_at")
    )
    return of_rows(feed, rows)


def of_rows(feed: str, rows: Sequence[Sequence[Any]]) -> dict[int, dict[str, Any] | None]:
    """The same, for rows that begin with an event's position, xact and context_at."""
    wanted = AmongIntegers(F("last"), tuple({row[2] for row in rows} - {None}))
    runs = Context.objects.filter(wanted, feed=feed)
    texts = {it.last: it.text for it in runs}
    return {
        position: None if xact is None else _parsed(texts.get(at), xact)
        for position, xact, at, *_ in rows
    }


def _parsed(text: str | None, xact: int) -> dict[str, Any]:
    try:
        found = orjson.loads(text) if text else {}
    except orjson.JSONDecodeError:
        found = None
    values = found if isinstance(found, dict) else {"text": text}
    if xact:
        values["transaction"] = xact
    return values


def erase(feed: str, events: Iterable[Event]) -> None:
    """Take their contexts from these events. A context that no other event has is deleted."""
    erased = [it for it in events if it.context_at or it.xact]
    Event.objects.filter(pk__in=[it.pk for it in erased]).update(context_at=None, xact=0)
    for run in Context.objects.filter(feed=feed, last__in={it.context_at or 0 for it in erased}):
        rest = Event.objects.filter(feed=feed, position__range=(run.first, run.last))
        if not rest.filter(context_at=run.last).exists():
            run.delete()
