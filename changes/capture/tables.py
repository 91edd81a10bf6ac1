"""Works out which tables a source's triggers watch, and what they copy."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, NamedTuple

from django.apps import apps
from django.core.exceptions import FieldDoesNotExist, ImproperlyConfigured
from django.db import connection
from django.db.models import Model
from django.db.models.query import ModelIterable

from changes.backends import backend
from changes.capture import keys, noticed, relations
from changes.capture.noticed import Kind, Read
from changes.capture.relations import Generic, Join, tables_of
from changes.feeds import Source, concrete, registry
from changes.utils.attempts import attempt
from changes.utils.ids import digest

# The schema hash of images from a table that may not match its model. Only their keys are read.
UNFIT = "unfit"
# The version of what the engine stores. A process with another version leaves the triggers alone.
FORMAT = 4


class Effect(Enum):
    """What a write to a table leads to."""

    EVENTS = auto()
    AUDIT = auto()
    # It only shows that rows have changed. See `changes.pipeline.visibility`.
    NOTHING = auto()


class Hop(NamedTuple):
    """One join on the way back from a related table to a source's records."""

    model: type[Model]
    # The field to filter by, and the field to select for the next hop, if there is one.
    by: Any
    onward: Any = None
    generic: Generic | None = None


@dataclass(frozen=True, eq=False)
class Capture:
    """One table that a source's triggers watch, and what they copy from it."""

    source: Source
    # Empty for the source's own table.
    link: str
    model: type[Model]
    # The fields that an image holds, in the model's order.
    fields: list[Any]
    # An update that changes none of these fields is ignored. None if every update counts.
    compared: list[Any] | None = None
    # For a parent or related table: the field that leads to the records, and the joins to follow.
    anchor: Any = None
    hops: tuple[Hop, ...] = ()
    is_parent: bool = False
    # In a generic relation's table, which rows count.
    generic: Generic | None = None
    effect: Effect = Effect.EVENTS

    @cached_property
    def name(self) -> str:
        return f"changes_{digest(self.source.feed.name, self.source.name, self.link)}"

    @cached_property
    def schema_hash(self) -> str:
        """A digest of the copied columns. An image with another hash has other columns."""
        return columns_digest(self.fields)

    @cached_property
    def is_whole(self) -> bool:
        """Whether an image of this table is enough to build its record's instance."""
        return not self.link and _has_whole_images(self.source)

    @cached_property
    def is_standalone(self) -> bool:
        """Whether that instance alone is declared to give the record's event."""
        return self.is_whole and not (self.source.related or self.source.publication)

    @cached_property
    def needs_old(self) -> bool:
        """Whether describing an update needs the row as it was before."""
        return self.source.takes_previous or (self.is_whole and self.source.key != "pk")

    @cached_property
    def copies_old(self) -> bool:
        """Whether an update's trigger copies the old row too."""
        # Without a latest description, only the old row shows which scopes a record has left.
        keeps_none = self.source.append_only or keys.may_be_too_long(self.model)
        leaves_scopes = self.is_whole and bool(self.source.feed.scopes) and keeps_none
        return bool(self.link) or self.needs_old or leaves_scopes

    @property
    def watched(self) -> list[Any]:
        """The fields whose values may affect a description, copied or not."""
        return self.compared or list(self.model._meta.local_concrete_fields)

    @property
    def traced_by(self) -> list[Any]:
        """For a parent or related table, the fields that show which records a row belongs to."""
        return list(filter(None, [self.anchor, self.generic and self.generic.field]))

    @cached_property
    def attnames(self) -> list[str]:
        return [field.attname for field in self.fields]

    @cached_property
    def left_out(self) -> list[str]:
        return [f.attname for f in self.model._meta.concrete_fields if f not in self.fields]

    @property
    def table(self) -> str:
        return self.model._meta.db_table

    @property
    def key_fields(self) -> list[Any]:
        return keys.key_fields(self.model)


def column_of(field: Any) -> str:
    """The name of a field's column, as the database keeps it."""
    name = str(field.column)
    # Strip the quotes from a name that was given quoted, which Django keeps.
    if name.startswith('"') and name.endswith('"'):
        name = name[1:-1].replace('""', '"')
    return backend.dialect.column_name(name)


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def columns_digest(fields: list[Any]) -> str:
    return digest([(field.column, field.db_type(connection)) for field in fields])


def captures(source: Source) -> dict[str, Capture]:
    """By link, for the declaration and for the noticed reads that are being followed."""
    return captures_with(source, noticed.of(source).followed)


def declared_captures(source: Source) -> dict[str, Capture]:
    return captures_with(source, frozenset())


@cache
def captures_with(source: Source, reads: frozenset[Read]) -> dict[str, Capture]:
    if not reads:
        return _declared(source)

    def named(kind: Kind) -> list[str]:
        return sorted(it.name for it in reads if it.kind == kind)

    paths = [it for it in named(Kind.RELATION) if relations.canonical(source.model, it)]
    if source.feed.snapshot:
        columns = list(filter(None, map(field_named, named(Kind.COLUMN))))
        found, effect = _following(source, [*source.related, *paths], columns), Effect.AUDIT
    else:
        found, effect = dict(declared_captures(source)), Effect.NOTHING
        for path in paths:
            for it in _related(source, relations.joins(source.model, path), {}):
                found.setdefault(it.link, replace(it, effect=effect))
    for model in filter(None, map(model_named, named(Kind.TABLE))):
        link = f"query {model._meta.label_lower}"
        found[link] = Capture(source, link, model, _only(model, ()), effect=effect)
    return found


def unwatched_fields(source: Source, reads: frozenset[Read] | None = None) -> dict[Any, Read]:
    """The fields that `fields` leaves out, unless they are among `reads` or the followed ones."""
    return _unwatched_fields(source, noticed.of(source).followed if reads is None else reads)


@cache
def _unwatched_fields(source: Source, reads: frozenset[Read]) -> dict[Any, Read]:
    return {
        field: Read(Kind.COLUMN, f"{field.model._meta.label_lower}.{field.name}")
        for it in captures_with(source, reads).values()
        for field in it.model._meta.local_concrete_fields
        if field not in it.watched
    }


def model_named(label: str) -> type[Model] | None:
    app_label, _, name = label.partition(".")
    return apps.all_models.get(app_label, {}).get(name)


def field_named(label: str) -> Any:
    """None if there is no such column any more."""
    model_label, _, name = label.rpartition(".")
    with suppress(FieldDoesNotExist):
        field = model._meta.get_field(name) if (model := model_named(model_label)) else None
        return field if field and field.concrete else None
    return None


def _declared(source: Source) -> dict[str, Capture]:
    if source.append_only and (source.related or not _has_whole_images(source)):
        raise ImproperlyConfigured(
            f"{source.label} cannot be append_only: it has related rows, parents or an odd key."
        )
    relations.check_lookups(source)
    return _following(source, source.related, ())


def _following(
    source: Source, related: Sequence[str], columns: Sequence[Any]
) -> dict[str, Capture]:
    paths = [relations.joins(source.model, path) for path in related]
    chosen = {route: {*fields, *columns} for route, fields in _chosen(source, paths).items()}
    found = [_table(source, table, chosen.get("")) for table in tables_of(source.model)]
    for path in paths:
        found += _related(source, path, chosen)
    return {capture.link: capture for capture in found}


@cache
def form_of(source: Source) -> str:
    """A digest of everything in a declaration that affects its triggers or descriptions."""
    tables = [
        (c.name, c.table, c.schema_hash, columns_digest(c.watched))
        for c in declared_captures(source).values()
    ]
    declaration = digest(tables, source.key, sorted(source.feed.scopes), source.append_only)
    primary_keys = [
        list(map(column_of, it.key_fields)) for it in declared_captures(source).values()
    ]
    return f"{FORMAT}:{declaration}:{digest(primary_keys)}"


def sources_of(model: type[Model]) -> list[Source]:
    """The sources that track the model's own table or a parent's."""
    return [
        source
        for feed in registry.values()
        for source in feed.sources
        if issubclass(model, concrete(source.model))
    ]


@cache
def _has_whole_images(source: Source) -> bool:
    # Parents' tables share no lock, so a writer that read early and committed late would overwrite
    # a newer state. And without a plain key, Python cannot find a record's outbox rows.
    model = concrete(source.model)
    if model._meta.parents or not keys.is_plain(model):
        return False
    return source.append_only or attempt(lambda: _gives_plain_rows(source), False)


def _gives_plain_rows(source: Source) -> bool:
    """Whether a query gives each row as it is. django-polymorphic's gives children, for one."""
    with source.feed.around():
        rows = source.model._base_manager.all()
    return rows._iterable_class is ModelIterable and not (
        rows.query.where or rows.query.annotations
    )


def _only(model: type[Model], wanted: Collection[Any] | None) -> list[Any]:
    key, fields = keys.key_fields(model), model._meta.local_concrete_fields
    return [field for field in fields if wanted is None or field in wanted or field in key]


def _chosen(source: Source, paths: Sequence[list[Join]]) -> dict[str, set[Any]]:
    """The fields whose changes count, by `_route`. For a route with no entry, all fields count."""
    model, chosen = source.model, defaultdict[str, set[Any]](set)
    if source.own_fields is not None:
        key = source.key.partition("__")[0]
        chosen[""] = {it for it in model._meta.concrete_fields if key in (it.name, it.attname)}
    routes = {_route(path[:count]) for path in paths for count in range(len(path) + 1)}
    for name in source.fields or ():
        through, _, last = name.rpartition("__")
        path = relations.joins(model, through, "fields") if through else []
        if through and _route(path) not in routes:
            raise ImproperlyConfigured(
                f"fields={name!r} goes through {through!r}, so add that to related, which has: "
                f"{', '.join(source.related) or 'nothing'}."
            )
        chosen[_route(path)].update(relations.column(path[-1].model if path else model, last, name))
    # A change of the fields that a path is joined by always counts.
    for path in paths:
        for count, join in enumerate(path):
            chosen.get(_route(path[:count]), set()).add(join.near)
            far = filter(None, [join.far, join.generic and join.generic.field])
            chosen.get(_route(path[: count + 1]), set()).update(far)
    return dict(chosen)


def _route(path: Sequence[Join]) -> str:
    """A path's canonical text, however it was spelt. It is part of the triggers' names."""
    return "".join(f"{_step(join)}{join.model._meta.label_lower} " for join in path)


def _step(join: Join) -> str:
    return f"{join.near.attname}>{join.far.attname} "


def _table(source: Source, table: type[Model], chosen: set[Any] | None) -> Capture:
    only_key = chosen is None and not (_has_whole_images(source) or source.takes_previous)
    fields = _only(table, () if only_key else chosen)
    compared = None if chosen is None else fields
    if table is concrete(source.model):
        return Capture(source, "", table, fields, compared)
    key = table._meta.pk
    hops = (Hop(source.model, key),)
    return Capture(source, table._meta.label_lower, table, fields, compared, key, hops, True)


def _related(
    source: Source, path: Sequence[Join], chosen: Mapping[str, set[Any]]
) -> Iterator[Capture]:
    hops: tuple[Hop, ...] = ()
    last: Join | None = None
    for count, join in enumerate(path):
        hops, last = (_hop_back(join.before, join.near, last), *hops), join
        holder, wanted = concrete(join.far.model), chosen.get(_route(path[: count + 1]))
        for table in tables_of(join.model):
            anchor, way = join.far, hops
            if issubclass(table, holder) and table is not holder:
                # Trace through the parent's table, since the child's row may be gone.
                anchor = table._meta.get_ancestor_link(holder)
                way = (_hop_back(holder, holder._meta.pk, join), *hops)
            elif table is not holder:
                anchor = table._meta.pk
                way = (_hop_back(join.model, anchor, join), *hops)
            generic = _generic_in(table, join) if table is holder else None
            yield Capture(
                source,
                f"{_route(path[:count])}{_step(join)}{table._meta.label_lower}",
                table,
                # The compared fields are not copied, so their text stays out of the outbox.
                fields=_only(table, [anchor, generic and generic.field]),
                compared=None if wanted is None else _only(table, {*wanted, anchor}),
                anchor=anchor,
                hops=way,
                generic=generic,
            )


def _hop_back(model: type[Model], by: Any, join: Join | None) -> Hop:
    """The hop back through `model`. `join` is how the path reached it: None for the source's."""
    return Hop(model, by, join.far, _generic_in(model, join)) if join else Hop(model, by)


def _generic_in(model: type[Model], join: Join) -> Generic | None:
    has_field = join.generic and join.generic.field in model._meta.concrete_fields
    return join.generic if has_field else None
