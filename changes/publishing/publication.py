"""A published model: its describe function, and the source that is declared for that."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db.models import Model
from rest_framework.serializers import Serializer

from changes.capture import keys, relations
from changes.capture.outbox import OPERATIONS
from changes.feeds import Change, Feed, Source
from changes.pipeline import observation
from changes.pipeline.query_reads import Rows
from changes.publishing import serializers
from changes.publishing.documents import KEY, Document, plain
from changes.utils.code_digest import code_digest
from changes.utils.ids import digest


class Reading:
    """One `Document` of a record. A record keeps what has been read for it."""

    def __init__(self, document: Document) -> None:
        self.document, self.slot = document, f"changes_{id(self)}"

    @cached_property
    def _row_of(self) -> Any:
        # Twice, so that it gives a tuple even for one column.
        return itemgetter(*self.document.columns, self.document.columns[0])

    def fetch(self, records: Sequence[Model], seen: set[Rows] | None = None) -> None:
        values = list(map(vars, records))
        if len(keys.key_fields(model := self.document.model)) > 1:
            for record, own in zip(records, values, strict=True):
                own["pk"] = keys.key_of(model, record)
        with observation.unobserved():
            built = self.document.build(map(self._row_of, values), seen)
        for own, it in zip(values, built, strict=True):
            own[self.slot] = it

    def of(self, record: Model) -> Any:
        if self.slot not in (values := vars(record)):
            self.fetch([record])
        return values[self.slot]


class Path(Reading):
    """A path in `scopes` or `where`."""

    def __init__(self, model: type[Model], path: object, option: str) -> None:
        super().__init__(Document(model))
        self.field = self.document.add(_text(path, option), f"{option}={path!r}")
        self.depth = len(list(self.document.walk()))

    def values(self, record: Model) -> list[Any]:
        """Each value at the path's end. A relation to no row gives None."""
        found = [*self.of(record).values()]
        for _, document in self.document.walk() if self.depth > 1 else ():
            if document.is_many:
                found = [row for rows in found for row in rows or ()]
            if document.step and not document.is_key:
                found = [row and next(iter(row.values())) for row in found]
        return found

    def clean(self, value: object) -> object:
        """A value of `where`, as `values` would give it."""
        try:
            given = value.pk if isinstance(value, Model) else value
            return None if value is None else plain(self.field, self.field.to_python(given))
        except ValidationError as error:
            message = f"where has a wrong value for {self.field}: {' '.join(error.messages)}"
            raise ImproperlyConfigured(message) from None


class Publication:
    def __init__(
        self,
        model: type[Model],
        fields: Sequence[str] | None,
        serializer: type[Serializer[Any]] | None,
        scopes: Mapping[str, str],
        where: Mapping[str, object],
    ) -> None:
        self.model, self.serializer, self._thread = model, serializer, threading.local()
        self.types = {it: f"{model._meta.model_name}.{it}" for it in OPERATIONS}
        self.data = Reading(Document(model, members={KEY: model._meta.pk}))
        for name in fields or ():
            self.data.document.add(_text(name, "fields"), f"fields={name!r}")
        self.scopes = {name: Path(model, path, "scopes") for name, path in scopes.items()}
        self.where = []
        for name, wanted in where.items():
            path = Path(model, name, "where")
            values = wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
            self.where.append((path, [path.clean(it) for it in values]))
        self.audience: list[Reading] = [*self.scopes.values(), *(it for it, _ in self.where)]
        self.readings = self.audience if serializer else [*self.audience, self.data]

    def describe(self, record: Model, change: str) -> Change | None:
        if (scopes := self._scopes_of(record)) is None:
            return None
        data = self._serialized(record) if self.serializer else self.data.of(record)
        return Change(self.types[change], data, {}, scopes)

    def describe_audience(self, record: Model, change: str) -> Change | None:
        scopes = self._scopes_of(record)
        return None if scopes is None else Change(self.types[change], scopes=scopes)

    def fetch(self, records: Sequence[Model]) -> None:
        for reading in self.readings:
            reading.fetch(records)

    def rows_read(self, record: Model, *, for_audience: bool) -> set[Rows]:
        seen = set[Rows]()
        for reading in self.audience if for_audience else self.readings:
            reading.fetch([record], seen)
        return seen

    def _scopes_of(self, record: Model) -> dict[str, list[Any]] | None:
        """None if the record does not match `where`."""
        for path, wanted in self.where:
            if not any(value in wanted for value in path.values(record)):
                return None
        return {name: path.values(record) for name, path in self.scopes.items()}

    def _serialized(self, record: Model) -> Any:
        # Each part of a batch has a thread of its own, and so builds the serializer's fields once.
        if not hasattr(self._thread, "serializer"):
            self._thread.serializer = serializers.instance_of(self.serializer)
        return self._thread.serializer.to_representation(record)


def source_of(
    feed: Feed,
    model: type[Model],
    fields: Sequence[str] | None,
    serializer: Any,
    scopes: Mapping[str, str],
    where: Mapping[str, object],
) -> Source:
    """Raises ImproperlyConfigured for a wrong declaration."""
    _check(feed, fields, serializer, scopes, where)
    it = Publication(model, fields, serializer, scopes, where)
    documents = [pair for reading in it.readings for pair in reading.document.walk()]
    fetched = serializers.relations_of(serializer, model) if serializer else []
    related = [*fetched, *(path for pair in documents for path in _relations(*pair))]
    code = code_digest(serializer, model) if serializer else None
    shapes = [(path, list(it.members), it.columns, it.is_key) for path, it in documents]
    wanted = [sorted(map(repr, values)) for _, values in it.where]
    return Source(
        feed,
        feed.name_for(model),
        model,
        it.describe,
        function_digest=digest(code, it.types, shapes, list(scopes), wanted),
        audience_slice=it.describe_audience,
        prefetch_related=relations.longest(fetched),
        fields=None if serializer else _columns(model, documents),
        related=relations.longest(filter(None, related)),
        exact=True,
        publication=it,
    )


def _check(feed: Feed, fields: object, serializer: Any, scopes: object, where: object) -> None:
    if (fields is None) == (serializer is None):
        raise ImproperlyConfigured("publish needs either fields or a serializer.")
    if not isinstance(fields, list | tuple | None):
        raise ImproperlyConfigured("fields must be a list of the names to publish.")
    if serializer and not (isinstance(serializer, type) and issubclass(serializer, Serializer)):
        raise ImproperlyConfigured("serializer must be a class of DRF's, and not an instance.")
    if not (isinstance(scopes, Mapping) and isinstance(where, Mapping)):
        raise ImproperlyConfigured(
            'scopes and where must be dicts, as in scopes={"customer": "customer_id"}.'
        )
    for name in scopes.keys() - feed.scopes:
        raise ImproperlyConfigured(feed.no_such_scope(name))


def _text(path: object, option: str) -> str:
    if not isinstance(path, str):
        raise ImproperlyConfigured(f'A path in {option} is a text, such as "customer__email".')
    return path


def _ordering(document: Document) -> Sequence[Any]:
    return (document.is_many and document.model._meta.ordering) or ()


def _relations(path: str, document: Document) -> Iterator[str]:
    """The document's path, and those of the other rows that a list is ordered by."""
    yield path
    for name in _ordering(document):
        prefixes = relations.with_prefixes([name.lstrip("-")] if isinstance(name, str) else [])
        found = (relations.canonical(document.model, it) for it in prefixes)
        yield from (relations.extend(path, it) for it in found if it)


def _columns(model: type[Model], documents: Sequence[tuple[str, Document]]) -> list[str] | None:
    """The source's `fields`: the columns whose changes can show."""
    found = set[str]()
    for path, it in documents:
        every = [field.attname for field in it.model._meta.concrete_fields]
        names = every if it.step and (it.is_filtered or _ordering(it)) else it.columns
        found.update(relations.extend(path, name) for name in names)
    own = {field.attname for field in model._meta.concrete_fields}
    # A trigger that compares no columns is faster.
    return sorted(found - own - {"pk"} if own <= found else found) or None
