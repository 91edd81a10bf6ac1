"""Reads a writer's own records back."""

from collections.abc import Iterable

from django.db.models import Model

from changes.feeds import Source
from changes.tracking import keys
from changes.utils.rows import fetch_related


def locked(source: Source, instances: Iterable[Model]) -> dict[str, Model]:
    """By row key. The lock gives their events a place among other writers' events."""
    model = source.model
    rows = source.records().select_related(None).select_for_update(no_key=True)
    records = list(keys.having(rows, [keys.key_of(model, instance) for instance in instances]))
    fetch_related(records, source.select_related)
    return {keys.row_key(model, keys.key_of(model, record)): record for record in records}
