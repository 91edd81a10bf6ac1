"""Works out which tables a source's triggers watch, and what they copy."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.db.models import Model

from changes.backends import backend
from changes.capture import keys, relations
from changes.capture.relations import Generic, Join
from changes.feeds import Source, concrete, registry
from changes.utils.ids import digest

# The schema hash of images from a table that may not match its model. Only their keys are read.
UNFIT = "unfit"
# The version of what the engine stores. A process with another version leaves the triggers alone.
FORMAT = 4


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

    @cached_property
    def name(self) -> str:
        return f"changes_{digest(self.source.feed.name, self.source.name, self.link)}"

    @cached_property
    def schema_hash(self) -> str:
        """A digest of the copied columns. An image with another hash has other columns."""
        return columns_digest(self.fields)

    @cached_property
    def is_whole(self) -> bool:
        """Whether an image of this table is enough to describe its record."""
        return not self.link and _has_whole_images(self.source)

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


@cache
def captures(source: Source) -> dict[str, Capture]:
    model = concrete(source.model)
    if source.append_only and not _has_whole_images(source):
        raise ImproperlyConfigured(
            f"{source.label} cannot be append_only: it has related rows, parents or an odd key."
        )
    relations.check_lookups(source)
    paths = [relations.joins(source.model, path) for path in source.related]
    chosen = _chosen(source, paths)
    found = [_table(source, table, chosen.get("")) for table in _tables(model)]
    for path in paths:
        found += _related(source, path, chosen)
    return {capture.link: capture for capture in found}


def form_of(source: Source) -> str:
    """A digest of everything in a declaration that affects its triggers or descriptions."""
    tables = [
        (c.name, c.table, c.schema_hash, columns_digest(c.watched))
        for c in captures(source).values()
    ]
    declaration = digest(tables, source.key, sorted(source.feed.scopes), source.append_only)
    primary_keys = [list(map(column_of, it.key_fields)) for it in captures(source).values()]
    return f"{FORMAT}:{declaration}:{digest(primary_keys)}"


def sources_of(model: type[Model]) -> list[Source]:
    """The sources that track the model's own table or a parent's."""
    return [
        source
        for feed in registry.values()
        for source in feed.sources
        if issubclass(model, captures(source)[""].model)
    ]


def _has_whole_images(source: Source) -> bool:
    # Several tables share no lock, so a writer that read early and committed late would overwrite a
    # newer state. And without a plain key, Python cannot find a record's outbox rows.
    model = concrete(source.model)
    return keys.is_plain(model) and not (source.related or model._meta.parents)


def _tables(model: type[Model]) -> list[type[Model]]:
    return [concrete(model), *(p for p in model._meta.get_parent_list() if not p._meta.proxy)]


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
        for table in _tables(join.model):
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
