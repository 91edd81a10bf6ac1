"""Looks up the events that a source's records have had."""

from collections.abc import Collection, Iterable
from typing import Any

from django.db.models.expressions import RawSQL

from changes.backends import backend
from changes.feeds import Source
from changes.models import Event
from changes.utils import sql


def last_events(source: Source, record_ids: Iterable[str], *fields: str) -> dict[str, list[Any]]:
    """By record id, these fields of each record's last event."""
    events = Event.objects.filter(pk__in=RawSQL(*_last_of_each(source, record_ids, "id")))
    return {id: rest for id, *rest in events.values_list("record_id", *fields)}


def announced(source: Source, record_ids: Collection[str]) -> set[str]:
    """The subset of `record_ids` that have had an event."""
    rows = sql.run(*_last_of_each(source, record_ids, "record_id")) if record_ids else []
    return {id for (id,) in rows if id is not None}


def _last_of_each(source: Source, record_ids: Iterable[str], column: str) -> tuple[str, list[str]]:
    """SQL for a column of each record's last event: one index probe, however long its history.

    With no condition on the position, the planner cannot choose the partial index of positions.
    """
    query = f"""SELECT (
        SELECT {column} FROM changes_event
        WHERE record_id = wanted.value AND feed = %s AND record_type = %s
        ORDER BY position DESC LIMIT 1
    ) FROM {backend.dialect.TEXTS} AS wanted"""
    return query, [source.feed.name, source.label, backend.dialect.as_json(record_ids)]
