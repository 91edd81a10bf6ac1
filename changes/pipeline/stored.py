"""Reads a source's stored records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from django.db import DataError, Error
from django.db.models import Model, prefetch_related_objects

from changes.capture import images, keys, relations
from changes.capture.keys import Key
from changes.feeds import Source
from changes.pipeline import supervising
from changes.utils import chunks
from changes.utils.rows import fetch_related

T = TypeVar("T")

# By row id, each a model instance or `images.Unreadable`.
Records = dict[str, Any]


def read(source: Source, wanted: Sequence[Key]) -> Records:
    """A value that Django cannot read spoils only its own record."""
    found = _by_row_id(source, keys.having(source.records().order_by(), wanted))
    if not isinstance(found, images.Unreadable):
        return found
    if len(wanted) == 1:
        return {keys.row_id(source.model, wanted[0]): found}
    return {row_id: it for key in wanted for row_id, it in read(source, [key]).items()}


def in_chunks(source: Source) -> Iterator[Records]:
    """All of a source's records by primary key, with no cursor open between two chunks."""
    remaining = source.records()
    while True:
        found = _by_row_id(source, remaining[: chunks.CHUNK])
        if isinstance(found, images.Unreadable):
            wanted = list(remaining.values_list(*keys.columns(source.model))[: chunks.CHUNK])
            found = read(source, wanted)
        else:
            wanted = [keys.key_of(source.model, it) for it in list(found.values())[-1:]]
        if not wanted:
            return
        yield found
        remaining = keys.after(source.records(), wanted[-1])


def fetch_relations(source: Source, records: Sequence[Model]) -> None:
    """For records that no query has made: `select_related`, and then as `prefetch`."""
    try_reading(lambda: fetch_related(records, source.select_related))
    prefetch(source, records)


def prefetch(source: Source, records: Iterable[object]) -> None:
    """Fetch the relations of many records at once.

    If that fails or hangs, each record fetches its own, so only those with a bad one are held.
    """
    sound = [record for record in records if isinstance(record, Model)]
    parents = relations.parent_paths(source)

    def fetch(records: list[Model]) -> None:
        source.prefetch(records)
        prefetch_related_objects(records, *parents)

    if sound and (source.prefetch_related or parents):
        supervising.call_each(iter([sound]), fetch, lambda *ignored: None, supervising.SECONDS)


def try_reading(function: Callable[[], T]) -> T | images.Unreadable:
    """Raises a database error, unless it comes from a stored value."""
    try:
        return function()
    except Exception as error:
        if isinstance(error, Error) and not _is_bad_value(error):
            raise
        return images.Unreadable(error)


def _by_row_id(source: Source, records: Iterable[Model]) -> Records | images.Unreadable:
    return try_reading(lambda: {keys.row_id_of(source.model, it): it for it in records})


def _is_bad_value(error: Error) -> bool:
    # SQLite's driver has no class of its own for text that is not UTF-8.
    return isinstance(error, DataError) or str(error).startswith("Could not decode to UTF-8")
