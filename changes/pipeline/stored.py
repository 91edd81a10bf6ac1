"""Reads a source's stored records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from django.db import Error
from django.db.models import Model

from changes.backends import backend
from changes.capture import images, keys, noticed, relations
from changes.capture.keys import Key
from changes.capture.noticed import Kind
from changes.feeds import Source
from changes.pipeline import answers, observation, timeouts
from changes.pipeline.environment import describing
from changes.pipeline.events import fit_id
from changes.utils import chunks
from changes.utils.attempts import attempt
from changes.utils.prefetch import prefetch as prefetch_lookups
from changes.utils.rows import bare_instance, fetch_related

T = TypeVar("T")

# By row id, each a model instance or `images.Unreadable`.
Records = dict[str, Any]


def read(source: Source, wanted: Sequence[Key]) -> Records:
    """Read records with `select_related`. An unreadable value fails only its own record."""

    def fetch() -> Records:
        if not source.needs_instances:
            every = [it.attname for it in source.model._meta.concrete_fields]
            names = [*{*keys.columns(source.model), *(source.own_fields or every)}]
            rows = keys.having(source.records().order_by(), wanted).values_list(*names)
            bare = (bare_instance(source.model, names, row) for row in rows)
            return {keys.row_id_of(source.model, it): it for it in bare}
        # Fetch relations separately: a join would read a shared row once for each record.
        records = list(keys.having(source.records().select_related(None).order_by(), wanted))
        fetch_related(records, source.select_related)
        observation.note_classes(source, records)
        return {keys.row_id_of(source.model, it): it for it in records}

    with describing(source.feed), observation.loading(source):
        if not isinstance(found := try_reading(fetch), images.Unreadable):
            return found
    if len(wanted) == 1:
        return {keys.row_id(source.model, wanted[0]): found}
    return {row_id: it for key in wanted for row_id, it in read(source, [key]).items()}


def keys_after(source: Source, after: Key | None, most: int) -> list[Key]:
    with describing(source.feed):
        remaining = keys.after(source.records(), after) if after else source.records()
        return list(remaining.values_list(*keys.columns(source.model))[:most])


def ids_in_chunks(source: Source) -> Iterator[dict[str, str]]:
    """Each record's id by row id, in chunks. Reads whole records only if the id is not a column."""
    model = source.model
    is_column = source.key in ("pk", *(field.attname for field in model._meta.concrete_fields))
    for wanted, ids in _key_chunks(source, source.key if is_column else ""):
        if ids:
            pairs = zip(wanted, ids, strict=True)
            yield {keys.row_id(model, key): fit_id(str(id)) for key, id in pairs}
        else:
            yield record_ids(source, read(source, wanted))


def record_ids(source: Source, records: Records) -> dict[str, str]:
    """Each record's id, by row id. An id that cannot be read is empty."""

    def id_of(record: Model) -> str:
        with observation.Call(source, record):
            return answers.record_id_of(source, record)

    with describing(source.feed):
        return {row_id: attempt(partial(id_of, it), "") for row_id, it in records.items()}


def _key_chunks(source: Source, field: str) -> Iterator[tuple[list[Key], list[Any]]]:
    """Yield each chunk's keys and values of `field`. The values are empty if any is unreadable."""
    columns, last = keys.columns(source.model), None

    def with_field() -> list[Key]:
        with describing(source.feed):
            remaining = keys.after(source.records(), last) if last else source.records()
            return list(remaining.values_list(*columns, field)[: chunks.CHUNK])

    while True:
        if field and isinstance(rows := try_reading(with_field), list):
            wanted, values = [row[:-1] for row in rows], [row[-1] for row in rows]
        else:
            wanted, values = keys_after(source, last, chunks.CHUNK), []
        if not wanted:
            return
        yield wanted, values
        last = wanted[-1]


def fetch_relations(source: Source, records: Iterable[object]) -> None:
    """Apply `select_related` and then `prefetch` to records that did not come from a query."""
    with observation.loading(source):
        if source.publication or observation.reads_other_rows(source):
            sound = [record for record in records if isinstance(record, Model)]
            try_reading(lambda: fetch_related(sound, source.select_related))
            prefetch(source, sound)


def prefetch(source: Source, records: Iterable[object]) -> None:
    """Fetch the relations of many records at once.

    If that fails or hangs, each record fetches its own, so only records with a bad one are held.
    """
    sound = [record for record in records if isinstance(record, Model)]
    further = relations.further_lookups(source, tuple(noticed.names(source, Kind.PREFETCH)))

    def fetch(records: list[Model]) -> None:
        if source.publication:
            source.publication.fetch(records)
        if source.needs_instances:
            with observation.Call(source, *records):
                source.prefetch(records)
                prefetch_lookups(records, further)

    def is_safe(records: object) -> bool:
        return source.is_self_contained

    if sound and (source.prefetch_related or further or source.publication):
        is_late = timeouts.after(timeouts.SECONDS)
        timeouts.call_each(source.feed, iter([sound]), fetch, lambda *_: None, is_late, is_safe)


def try_reading(function: Callable[[], T]) -> T | images.Unreadable:
    """Call `function`, and return any error as `Unreadable`.

    A database error is raised instead, unless a stored value caused it.
    """
    try:
        return function()
    except Exception as error:
        if isinstance(error, Error) and not backend.images.is_bad_value(error):
            raise
        return images.Unreadable(error)
