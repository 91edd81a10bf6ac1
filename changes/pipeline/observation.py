"""Observes what a describe function reads, through its queries.

A column that no trigger watches is deferred, so reading it makes a query too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import Model, signals

from changes.capture import noticed
from changes.capture.noticed import Read
from changes.capture.tables import captures, unwatched_fields
from changes.feeds import Change, Source, concrete, family
from changes.pipeline.query_reads import Trace, instances_around, unlisted
from changes.utils import primary
from changes.utils.prefetch import accessor_of

PLAIN_FROM_DB = vars(Model)["from_db"].__func__

_is_deferring = ContextVar("changes_deferring", default=True)
_call = ContextVar["Call | None"]("changes_call", default=None)
# The sources whose functions have made a query in this process.
_querying = set[Source]()


class Call:
    """A block in which a source's code runs for these records.

    Without records, it is the engine that is loading them, and only reads of columns are noted.
    """

    __slots__ = ("is_traced", "records", "source", "token", "trace")

    def __init__(self, source: Source, *records: object, is_traced: bool | None = None) -> None:
        self.source, self.records = source, records
        is_unknown = source.feed.snapshot and source.needs_instances
        self.is_traced = is_unknown if is_traced is None else is_traced
        self.trace: Trace | None = None

    def __enter__(self) -> "Call":
        self.token = _call.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _call.reset(self.token)

    def see(self, sql: str, params: Any) -> None:
        if self.records:
            _querying.add(self.source)
        if self.is_traced:
            self.traced().add(sql, params, primary.take_hint())

    def traced(self) -> Trace:
        self.trace = self.trace or Trace(self.source, self.records)
        return self.trace

    def may_load(self, read: Read) -> bool:
        """Whether instances keep this column, because it is known to be read."""
        return noticed.is_known(self.source, read)


class StrictCall(Call):
    """It defers every column that has no trigger, even one that is known to be read."""

    def __init__(self, source: Source, *records: object, is_noting: bool) -> None:
        super().__init__(source, *records, is_traced=True)
        self.trace = Trace(source, records, is_noting=is_noting)

    def may_load(self, read: Read) -> bool:
        return bool(self.trace and read in self.trace.columns)


@contextmanager
def deferring_nothing() -> Iterator[None]:
    token = _is_deferring.set(False)
    try:
        yield
    finally:
        _is_deferring.reset(token)


@contextmanager
def unobserved() -> Iterator[None]:
    """For the queries of a declaration, which are known."""
    token = _call.set(None)
    try:
        yield
    finally:
        _call.reset(token)


def can_defer(model: Any) -> bool:
    """A model that reads its fields as an instance is made would load them without end."""
    return bool(model.__init__ is Model.__init__ and model.from_db.__func__ is PLAIN_FROM_DB)


def listening() -> AbstractContextManager[Any]:
    is_listening = _execute in connection.execute_wrappers
    return nullcontext() if is_listening else connection.execute_wrapper(_execute)


def reads_other_rows(source: Source) -> bool:
    """As far as this process knows."""
    has_lookups = source.related or source.select_related or source.prefetch_related
    return bool(has_lookups or source in _querying or noticed.of(source).states)


def describe(
    source: Source, record: Model, change: str, previous: Model | None = None
) -> Change | None:
    """Call the source's function."""
    while True:
        try:
            if source.is_called_directly:
                return source.function(record, change)
            return source.describe(record, change, previous)
        except KeyError as error:
            # A field such as django-money's looks for a column in `__dict__`, and never loads it.
            if not _load_column(source, [record, previous], str(error).strip("'")):
                raise


def loading(source: Source) -> Call:
    """A block in which the engine reads records for the function."""
    watched = captures(source).values() if source.needs_instances else ()
    for model in {it.model for it in watched if it.compared is not None}:
        _defer_columns_of(model)
    if source.feed.snapshot:
        for path in source.select_related:
            _note_path(source, path)
    return Call(source)


def note_classes(source: Source, records: Iterable[Model]) -> None:
    """A query may give a child model's instance, as with django-polymorphic."""
    model = concrete(source.model)
    for child in {concrete(type(it)) for it in records} - {model} if source.feed.snapshot else ():
        links = child._meta.get_path_from_parent(model)
        _note_path(source, "__".join(accessor_of(it.join_field) for it in links))


def _note_path(source: Source, path: str) -> None:
    for read in unlisted(source, path):
        noticed.note(source, read)


def _execute(execute: Callable[..., Any], sql: Any, params: Any, *rest: Any) -> Any:
    if call := _call.get():
        call.see(str(sql), params)
    return execute(sql, params, *rest)


@cache
def _defer_columns_of(model: type[Model]) -> None:
    for sender in family(model):
        signals.post_init.connect(_defer_columns, sender)


def _defer_columns(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    call = _call.get()
    if not (call and call.is_traced and _is_deferring.get() and instance.pk is not None):
        return
    for field, read in unwatched_fields(call.source).items():
        if not issubclass(sender, field.model) or call.may_load(read):
            continue
        if can_defer(sender):
            vars(instance).pop(field.attname, None)
        # The record's own columns are observed in its images. Any other may be read.
        elif not issubclass(call.source.model, field.model):
            call.traced().add_column(field)


def _load_column(source: Source, records: Iterable[object], name: str) -> bool:
    """Load a deferred column of that name, wherever the records hold one. False if they do not."""
    call, is_loaded = _call.get(), False
    unwatched = unwatched_fields(call.source if call else source)
    fields = [it for it in unwatched if it.attname == name]
    if call and call.is_traced:
        # The instance may be one that the function makes anew at each call.
        is_loaded = not all(call.may_load(unwatched[it]) for it in fields)
        for field in fields:
            call.traced().add_column(field)
    with Call(source, is_traced=False):
        for instance, _ in instances_around(records):
            if name in instance.get_deferred_fields():
                stored = type(instance)._base_manager.using(DEFAULT_DB_ALIAS)
                vars(instance)[name] = stored.values_list(name, flat=True).get(pk=instance.pk)
                is_loaded = True
    return is_loaded
