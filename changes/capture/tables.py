"""Works out which tables a source's triggers watch, and what they copy."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from django.core.exceptions import FieldDoesNotExist, ImproperlyConfigured
from django.db import connection
from django.db.models import ForeignKey, Model

from changes.capture import keys
from changes.feeds import Source, concrete, registry
from changes.utils.ids import digest

# One join on the way back to a source's records: a model, a field to filter by, one to select.
Hop = tuple[type[Model], str, str]
# The schema hash of images from a table that may not match its model. Only their keys are read.
UNFIT = "unfit"
# Of what the engine stores. A process of another format leaves the triggers alone.
FORMAT = 3


@dataclass(frozen=True, eq=False)
class Capture:
    """One table of one source."""

    source: Source
    # Empty for the source's own table.
    link: str
    model: type[Model]
    # The fields that an image holds, in the model's order.
    fields: list[Any]
    # An update that leaves the image as it was is passed over.
    filtered: bool = False
    # In other tables: the field whose value leads to the records, and the way there.
    anchor: Any = None
    hops: tuple[Hop, ...] = ()
    is_parent: bool = False

    @cached_property
    def name(self) -> str:
        return f"changes_{digest(self.source.feed.name, self.source.name, self.link)}"

    @cached_property
    def schema_hash(self) -> str:
        """An image with another hash was made for other columns."""
        return columns_digest(self.fields)

    @cached_property
    def is_whole(self) -> bool:
        """Whether an image of this table is enough to describe its record."""
        return not self.link and _has_whole_images(self.source)

    @cached_property
    def needs_old(self) -> bool:
        """Whether describing an update takes the row as it was before."""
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
        """The fields whose values may bear on a description, copied or not."""
        return self.fields if self.filtered else list(self.model._meta.local_concrete_fields)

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
    # Django leaves a name that is quoted already as it is, and PostgreSQL cuts a long one short.
    if name.startswith('"') and name.endswith('"'):
        name = name[1:-1].replace('""', '"')
    return name if connection.vendor == "sqlite" else name.encode()[:63].decode(errors="ignore")


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def columns_digest(fields: list[Any]) -> str:
    return digest([(field.column, field.db_type(connection)) for field in fields])


@cache
def captures(source: Source) -> dict[str, Capture]:
    model = concrete(source.model)
    if source.append_only and not _has_whole_images(source):
        raise ImproperlyConfigured(
            f"{source.label} cannot be append_only: it has related rows, parents or an odd key."
        )
    paths = [_joins(model, path) for path in source.related]
    chosen = _chosen(source, {path[0][1] for path in paths})
    found = [_table(source, table, chosen) for table in _tables(model)]
    for path in paths:
        found += _related(source, path)
    return {capture.link: capture for capture in found}


def form_of(source: Source) -> str:
    """Changes with whatever in a declaration bears on its triggers or its descriptions."""
    tables = [
        (c.name, c.table, c.schema_hash, columns_digest(c.watched))
        for c in captures(source).values()
    ]
    return f"{FORMAT}:{digest(tables, source.key, sorted(source.feed.scopes), source.append_only)}"


def sources_of(model: type[Model]) -> list[Source]:
    """Those of the model's own table and of its parents'."""
    return [
        source
        for feed in registry.values()
        for source in feed.sources
        if issubclass(model, captures(source)[""].model)
    ]


def _has_whole_images(source: Source) -> bool:
    # Several tables share no lock, so a writer that read early and committed late would have the
    # last word. And without a plain key, Python cannot find a record's outbox rows.
    model = concrete(source.model)
    return keys.is_plain(model) and not (source.related or model._meta.parents)


def _tables(model: type[Model]) -> list[type[Model]]:
    return [concrete(model), *(p for p in model._meta.get_parent_list() if not p._meta.proxy)]


def _only(model: type[Model], wanted: Collection[Any] | None) -> list[Any]:
    key, fields = keys.key_fields(model), model._meta.local_concrete_fields
    return [field for field in fields if wanted is None or field in wanted or field in key]


def _field(model: type[Model], name: str) -> Any:
    for relation in model._meta.related_objects:
        if relation.get_accessor_name() == name:
            return relation
    try:
        return model._meta.get_field(name)
    except FieldDoesNotExist as error:
        raise ImproperlyConfigured(str(error)) from None


def _chosen(source: Source, links: set[Any]) -> set[Any] | None:
    """The fields whose changes count, or None for all."""
    if source.fields is None:
        return None
    chosen = {_field(source.model, name) for name in source.fields if name != "pk"}
    for field in chosen:
        if field not in source.model._meta.concrete_fields:
            raise ImproperlyConfigured(
                f"{field.name!r} is not a column of {source.label}. List it in related instead."
            )
    key = source.key.partition("__")[0]
    columns = source.model._meta.concrete_fields
    return chosen | links | {field for field in columns if key in (field.name, field.attname)}


def _table(source: Source, table: type[Model], chosen: set[Any] | None) -> Capture:
    only_key = chosen is None and not (_has_whole_images(source) or source.takes_previous)
    fields, filtered = _only(table, () if only_key else chosen), chosen is not None
    if table is concrete(source.model):
        return Capture(source, "", table, fields, filtered)
    key = table._meta.pk
    hops = ((source.model, key.attname, "pk"),)
    return Capture(source, table._meta.label_lower, table, fields, filtered, key, hops, True)


def _joins(model: type[Model], path: str) -> list[tuple[type[Model], Any, type[Model], Any]]:
    """Each join of a path: a model and its field, then the next model and its field."""
    joins = []
    for name in path.split("__"):
        field = _field(model, name)
        for join in getattr(field, "path_infos", [None]):
            key = join and (join.join_field if join.direct else join.join_field.field)
            if not isinstance(key, ForeignKey):
                raise ImproperlyConfigured(
                    f"{name!r} in related={path!r} is not a foreign key, its reverse, or a "
                    f"many-to-many field of {model._meta.label}."
                )
            near, far = (key, key.target_field) if join.direct else (key.target_field, key)
            joins.append((model, near, join.to_opts.model, far))
            model = join.to_opts.model
    return joins


def _related(
    source: Source, joins: list[tuple[type[Model], Any, type[Model], Any]]
) -> Iterator[Capture]:
    hops: tuple[Hop, ...] = ()
    route, onward = "", "pk"
    for before, near, model, far in joins:
        hops = ((before, near.attname, onward), *hops)
        route, onward = f"{route}{near.attname}>{far.attname} ", far.attname
        holder = concrete(far.model)
        for table in _tables(model):
            anchor, way = far, hops
            if issubclass(table, holder) and table is not holder:
                # The child's row may be gone, and its parent's still there.
                anchor = table._meta.get_ancestor_link(holder)
                way = ((holder, "pk", onward), *hops)
            elif table is not holder:
                anchor = table._meta.pk
                way = ((model, anchor.attname, onward), *hops)
            link = route + table._meta.label_lower
            yield Capture(source, link, table, _only(table, [anchor]), anchor=anchor, hops=way)
        route += f"{model._meta.label_lower} "
