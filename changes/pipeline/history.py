"""Looks up the events that a source's records have had."""

from collections.abc import Iterable
from typing import Any

from changes.feeds import Source
from changes.models import Event
from changes.utils.among import among


def events_of(source: Source, record_ids: Iterable[str], *fields: str) -> list[tuple[Any, ...]]:
    """The record id and these fields of each event about these records."""
    # By record id alone, so that the planner has one index to choose from.
    events = Event.objects.filter(among("record_id", record_ids))
    rows = events.values_list("feed", "record_type", "record_id", *fields)
    return [row[2:] for row in rows if row[:2] == (source.feed.name, source.label)]


def announced(source: Source, record_ids: Iterable[str]) -> set[str]:
    return {event[0] for event in events_of(source, record_ids)}
