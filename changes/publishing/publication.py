"""A published model: its describe function, and the source that is declared for that."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model
from rest_framework.serializers import Serializer

from changes.capture import keys, relations
from changes.capture.outbox import OPERATIONS
from changes.feeds import Change, Feed, Source
from changes.pipeline import observation
from changes.pipeline.query_reads import Rows
from changes.publishing import lists, serializers
from changes.publishing.audiences import Audience, text_of
from changes.publishing.documents import KEY, Document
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
            self.data.document.add(text_of(name, "fields"), f"fields={name!r}")
        self.audience = Audience(model, scopes, where)
        # Empty if every record is shown to all.
        self.deciding = [Reading(self.audience.document)] * bool(scopes or where)
        self.readings = self.deciding if serializer else [*self.deciding, self.data]

    def describe(self, record: Model, change: str) -> Change | None:
        if (scopes := self._scopes_of(record)) is None:
            return None
        data = self._serialized(record) if self.serializer else self.data.of(record)
        return Change(self.types[change], data, {}, scopes)

    def describe_audience(self, record: Model, change: str) -> Change | None:
        scopes = self._scopes_of(record)
        return None if scopes is None else Change(self.types[change], scopes=scopes)

    def fields(self) -> dict[str, Any]:
        """By key of `data`: a model's field, a `Document` or a serializer's field."""
        if not self.serializer:
            return self.data.document.members
        return serializers.readable(serializers.instance_of(self.serializer))

    def fetch(self, records: Sequence[Model]) -> None:
        for reading in self.readings:
            reading.fetch(records)

    def rows_read(self, record: Model, *, for_audience: bool) -> set[Rows]:
        seen = set[Rows]()
        for reading in self.deciding if for_audience else self.readings:
            reading.fetch([record], seen)
        return seen

    def _scopes_of(self, record: Model) -> dict[str, list[Any]] | None:
        return self.audience.scopes_of(self.deciding[0].of(record)) if self.deciding else {}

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
    _follow_lists(feed, documents)
    related = [*fetched, *(path for path, _ in documents)]
    related += [relations.extend(path, way) for path, it in documents for way in it.joined]
    related += serializers.joined_by_lists(model, fetched)
    code = serializer and (
        code_digest(serializer, model),
        serializers.shape_of(serializers.instance_of(serializer)),
    )
    shapes = [(path, list(it.members), it.columns, it.is_key) for path, it in documents]
    wanted = [(names, sorted(map(repr, values))) for names, values in it.audience.where]
    return Source(
        feed,
        feed.name_for(model),
        model,
        it.describe,
        function_digest=digest(code, it.types, shapes, it.audience.scopes, wanted),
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


def _follow_lists(feed: Feed, documents: Sequence[tuple[str, Document]]) -> None:
    for path, it in documents:
        if it.is_many:
            with feed.around():
                it.joined, unreached = lists.joined_by(it.model)
            if unreached:
                raise ImproperlyConfigured(
                    f"The default manager or the ordering of {path!r} reads"
                    f" {min(model.__name__ for model in unreached)} in a way that cannot be"
                    " followed. Publish it with a serializer, on a snapshot feed."
                )


def _columns(model: type[Model], documents: Sequence[tuple[str, Document]]) -> list[str] | None:
    """The source's `fields`: the columns whose changes can show."""
    named = set[tuple[str, str]]()
    for path, it in documents:
        named.update((path, name) for name in it.columns)
        if it.is_many and (it.is_filtered or it.model._meta.ordering):
            for way in ["", *it.joined]:
                end = relations.end_of(it.model, way) if way else it.model
                start = relations.extend(path, way) if way else path
                every = end._meta.concrete_fields if end else ()
                named.update((start, field.attname) for field in every)
    # `fields` takes no path to a column such as `_order`. If it names none of a model, all count.
    whole = {path for path, name in named if path and name.startswith("_")}
    found = {relations.extend(path, name) for path, name in named if path not in whole}
    own = {field.attname for field in model._meta.concrete_fields}
    # A trigger that compares no columns is faster.
    return sorted(found - own - {"pk"} if own <= found else found) or None
