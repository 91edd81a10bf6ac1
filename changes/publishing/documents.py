"""Turns paths such as `lines__sku` into nested values, with a query for each relation.

It reads columns, and makes no model instance.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import BinaryField, F, Manager, Model, QuerySet

from changes.capture import keys, relations
from changes.capture.relations import Join, Step
from changes.feeds import concrete
from changes.pipeline.query_reads import Rows, as_text
from changes.utils.among import AmongIntegers
from changes.utils.attempts import attempt
from changes.utils.json import to_exact_json

KEY = "id"


@dataclass(eq=False)
class Document:
    """The shape of what is read from a model's rows."""

    model: type[Model]
    # The relation that leads to it. None for the published model itself.
    step: Step | None = None
    # By key, a field or a `Document`.
    members: dict[str, Any] = field(default_factory=dict)
    # Its relation was named alone, so each row gives its key in place of a dict.
    is_key: bool = False
    # For a list, the paths from its rows that its manager and its ordering read.
    joined: Sequence[str] = ()

    def add(self, path: str, where: str) -> Any:
        """Returns the field that the path ends in. `where` names the path in an error."""
        name, _, rest = path.partition("__")
        found = relations.member(self.model, name, where, is_last=not rest)
        inner = self.members.get(name)
        if not (rest or isinstance(inner, Document)) and relations.is_column(self.model, found):
            self.members[name] = found
            return found
        key = found.related_model._meta.pk
        if not isinstance(inner, Document):
            step = relations.step_of(self.model, found)
            own = {KEY: key} if inner else {}
            inner = self.members[name] = Document(step.joins[-1].model, step, own, not rest)
        if rest:
            inner.is_key = False
            return inner.add(rest, where)
        return inner.members.setdefault(KEY, key)

    @cached_property
    def columns(self) -> list[str]:
        """For each member its column's attribute, or the one that its relation starts from."""
        return [
            it.step.joins[0].near.attname if isinstance(it, Document) and it.step else it.attname
            for it in self.members.values()
        ]

    @property
    def is_many(self) -> bool:
        return bool(self.step and not self.step.is_to_one)

    def walk(self, path: str = "") -> Iterator[tuple[str, "Document"]]:
        """Itself and each document within it, after its path."""
        yield path, self
        for it in self.members.values():
            if isinstance(it, Document) and it.step:
                yield from it.walk(relations.extend(path, it.step.name))

    @property
    def is_filtered(self) -> bool:
        """Whether its manager may leave rows out, as one for soft deletion does."""
        return type(self._manager).get_queryset is not Manager.get_queryset

    @property
    def _manager(self) -> Manager[Any]:
        """The one that Django uses for such a relation."""
        return self.model._default_manager if self.is_many else self.model._base_manager

    def build(self, rows: Iterable[Sequence[Any]], seen: set[Rows] | None = None) -> list[Any]:
        """A value for each row of `columns`. It adds the related rows that it reads to `seen`."""
        names = list(self.members)
        built = [dict(zip(names, row, strict=False)) for row in rows]
        for name, member in self.members.items():
            if isinstance(member, Document):
                found = member.follow({it[name] for it in built} - {None}, seen)
                if member.is_many:
                    for it in built:
                        it[name] = found.get(it[name], [])
                else:
                    for it in built:
                        it[name] = found.get(it[name], [None])[0]
            elif not _is_plain(member):
                for it in built:
                    it[name] = plain(member, it[name])
        return [it[KEY] for it in built] if self.is_key else built

    def follow(self, values: set[Any], seen: set[Rows] | None) -> dict[Any, list[Any]]:
        """By each value of the column that the relation starts from, its rows in order."""
        assert self.step, "The published model is not reached by a relation."
        *links, last = self.step.joins
        # For each value of the join's own column, the starting values that lead to it.
        reached = _converted(self.step.joins[0], {value: [value] for value in values})
        for join, following in zip(links, self.step.joins[1:], strict=True):
            pairs = _matching(join.model._base_manager.order_by(), join, reached, seen)
            onward = defaultdict[Any, list[Any]](list)
            for own, value in pairs.values_list(join.far.attname, following.near.attname):
                onward[value] += reached.get(own, ())
            reached = _converted(following, onward)
        if seen is not None:
            joins = (it for path in self.joined for it in relations.joins(self.model, path))
            seen.update(Rows(concrete(it.model)) for it in joins)
        ordered = _matching(self._manager.all(), last, reached, seen)
        ordered = ordered.order_by(*_ordering_of(ordered) if self.is_many else (), "pk")
        rows = list(ordered.prefetch_related(None).values_list(*self.columns, last.far.attname))
        found = defaultdict[Any, list[Any]](list)
        for row, built in zip(rows, self.build(rows, seen), strict=True):
            for value in reached.get(row[-1], ()):
                found[value].append(built)
        return found


def _ordering_of(rows: QuerySet[Any]) -> list[Any]:
    return [it for it in rows.query.order_by or rows.model._meta.ordering or () if it != "?"]


def plain(field: Any, value: Any) -> Any:
    """The value if JSON can hold it, and otherwise the text that a fixture would have."""
    try:
        to_exact_json(value)
    except TypeError:
        return keys.as_text(field, value)
    return value


def _is_plain(field: Any) -> bool:
    """Whether its values are known to need no conversion."""
    is_djangos = type(field).__module__.startswith("django.db.")
    return is_djangos and not isinstance(getattr(field, "output_field", field), BinaryField)


def _converted(join: Join, reached: dict[Any, list[Any]]) -> dict[Any, list[Any]]:
    """A generic relation may hold ids in another type than their own."""
    if not join.generic:
        return reached
    return {attempt(partial(join.far.to_python, it), None): to for it, to in reached.items()}


def _matching(
    rows: QuerySet[Any], join: Join, reached: dict[Any, Any], seen: set[Rows] | None
) -> QuerySet[Any]:
    values, rows = tuple(reached.keys() - {None}), rows.using(DEFAULT_DB_ALIAS)
    if seen is not None:
        holder = concrete(join.far.model)
        seen.update(Rows(holder, join.far, as_text(it)) for it in values)
        seen.update(Rows(it) for it in relations.tables_of(join.model) if it is not holder)
    if join.generic:
        rows = rows.filter(**{f"{join.generic.field.name}__in": join.generic.content_types()})
    if set(map(type, values)) == {int} and _is_plain(join.far):
        return rows.filter(AmongIntegers(F(join.far.attname), values))
    return rows.filter(**{f"{join.far.attname}__in": values})
