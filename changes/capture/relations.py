"""Resolves the names and paths in a declaration. The error for a wrong one lists valid names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS
from django.db.models import ForeignKey, Model, Prefetch, QuerySet

from changes.errors import choose_from
from changes.feeds import Source, concrete
from changes.utils.prefetch import accessor_of


class Generic(NamedTuple):
    """The rows of a generic relation's table that belong to one model."""

    # The table's foreign key to ContentType.
    field: Any
    owner: type[Model]

    def content_types(self) -> QuerySet[Any]:
        # Avoid get_for_model(), which may write, and whose cache outlives a restore.
        meta = self.owner._meta
        types: QuerySet[Any] = self.field.related_model._base_manager.using(DEFAULT_DB_ALIAS)
        return types.filter(app_label=meta.app_label, model=meta.model_name)


class Join(NamedTuple):
    """One join of a path: from the field `near` of `before` to the field `far` of `model`."""

    before: type[Model]
    near: Any
    model: type[Model]
    far: Any
    generic: Generic | None = None


class Step(NamedTuple):
    """One relation of a model."""

    name: str
    joins: tuple[Join, ...]
    is_to_one: bool

    @property
    def tables(self) -> list[type[Model]]:
        return [table for join in self.joins for table in tables_of(join.model)]


def tables_of(model: type[Model]) -> list[type[Model]]:
    """The models whose tables hold an instance."""
    return [concrete(model), *(p for p in model._meta.get_parent_list() if not p._meta.proxy)]


@cache
def steps_from(model: type[Model]) -> list[Step]:
    return [step_of(model, it) for it in model._meta.get_fields() if _can_follow(it)]


def step_of(model: type[Model], field: Any) -> Step:
    return Step(accessor_of(field), tuple(_joins_of(model, field)), _is_to_one(field))


def is_column(model: type[Model], field: Any) -> bool:
    return field is model._meta.pk or field in model._meta.concrete_fields


def member(model: type[Model], name: str, where: str, *, is_last: bool) -> Any:
    """The field for one name of a published path."""
    if not is_last:
        return _field(model, name, where, "a relation", _can_follow)
    if name == "pk":
        return model._meta.pk
    advice = " For a computed value, use a serializer." * hasattr(model, name)
    return _field(
        model, name, where, "a field", lambda it: is_column(model, it) or _can_follow(it), advice
    )


def extend(path: str, name: str) -> str:
    return f"{path}__{name}" if path else name


@cache
def canonical(model: type[Model], path: str) -> str | None:
    """The path, spelt with attributes' names. None if it cannot be followed."""
    with suppress(ImproperlyConfigured):
        return "__".join(map(accessor_of, _fields(model, path)))
    return None


@cache
def end_of(model: type[Model], path: str) -> type[Model] | None:
    return joins(model, path)[-1].model if canonical(model, path) else None


def with_prefixes(paths: Iterable[str]) -> set[str]:
    splits = [path.split("__") for path in paths]
    return {"__".join(names[: n + 1]) for names in splits for n in range(len(names))}


def longest(paths: Iterable[str]) -> list[str]:
    """Those that no other begins with."""
    every = set(paths)
    return sorted(every - with_prefixes(it.rpartition("__")[0] for it in every))


@cache
def is_listed(source: Source, path: str) -> bool:
    """Whether `related` has a canonical path, or one that begins with it."""
    return path in with_prefixes(canonical(source.model, it) or it for it in source.related)


def joins(model: type[Model], path: str, option: str = "related") -> list[Join]:
    found: list[Join] = []
    for field in _fields(model, path, option):
        found += _joins_of(found[-1].model if found else model, field)
    return found


def column(model: type[Model], name: str, path: str) -> list[Any]:
    """The field that a path in `fields` ends in or, for "pk", the primary key's fields."""
    if name == "pk":
        return list(model._meta.pk_fields)
    is_column = model._meta.concrete_fields.__contains__
    advice = " A relation belongs in related."
    return [_field(model, name, f"fields={path!r}", "a column", is_column, advice)]


@cache
def further_lookups(source: Source, seen_whole: tuple[str, ...]) -> list[str]:
    """What to prefetch besides `select_related` and `prefetch_related`.

    That is the leading foreign keys of each `related` path, and the paths that the function has
    been seen to read whole.
    """
    parents = set()
    for path in source.related:
        leading = takewhile(lambda it: isinstance(it, ForeignKey), _fields(source.model, path))
        parents.add("__".join(field.name for field in leading))
    prefetched = [str(getattr(it, "prefetch_to", it)) for it in source.prefetch_related]
    fetched = with_prefixes([*source.select_related, *prefetched])
    whole = {it for it in seen_whole if canonical(source.model, it)}
    whole |= fetched | with_prefixes(parents - {""})
    return longest(path for path in whole - fetched if with_prefixes([path]) <= whole)


def check_lookups(source: Source) -> None:
    """Check `key` and the lookups now. Django would fail only when a record is first described."""
    if (name := source.key.partition("__")[0]) != "pk" and not hasattr(source.model, name):
        _field(source.model, name, f"key={source.key!r}", "a field", lambda it: it.concrete)
    for path in source.select_related:
        _check_select(source.model, path)
    made = {
        it.prefetch_to for it in source.prefetch_related if isinstance(it, Prefetch) and it.to_attr
    }
    for lookup in source.prefetch_related:
        _check_prefetch(source.model, str(getattr(lookup, "prefetch_through", lookup)), made)


def _check_select(model: Any, path: str) -> None:
    for name in path.split("__"):
        valid = {it.name: it for it in model._meta.get_fields() if _is_to_one(it)}
        if name not in valid:
            raise _refusal(
                model, name, f"select_related={path!r}", "a relation to one row", [*valid]
            )
        model = valid[name].related_model


def _check_prefetch(model: Any, path: str, made: set[str]) -> None:
    """Check one `prefetch_related` path. `made` holds the paths that a `to_attr` adds."""
    names = path.split("__")
    for count, name in enumerate(names, 1):
        relations = {accessor_of(it): it for it in model._meta.get_fields() if it.is_relation}
        if name not in relations:
            # Django also follows a property or an earlier lookup's attribute. Stop checking there.
            is_passed = count < len(names) and hasattr(model, name)
            if is_passed or "__".join(names[:count]) in made:
                return
            raise _refusal(model, name, f"prefetch_related={path!r}", "a relation", [*relations])
        # A generic foreign key leads to any model.
        if not (model := relations[name].related_model):
            return


def _fields(model: type[Model], path: str, option: str = "related") -> Iterator[Any]:
    for name in path.split("__"):
        yield (field := _field(model, name, f"{option}={path!r}", "a relation", _can_follow))
        model = field.related_model


def _field(
    model: type[Model],
    name: str,
    where: str,
    noun: str,
    fits: Callable[[Any], object],
    advice: str = "",
) -> Any:
    fields: list[Any] = [it for it in model._meta.get_fields(include_hidden=True) if fits(it)]
    for spelling in (accessor_of, lambda it: it.name, lambda it: getattr(it, "attname", None)):
        for field in fields:
            if spelling(field) == name:
                return field
    raise _refusal(model, name, where, noun, list(map(accessor_of, fields)), advice)


def _refusal(
    model: type[Model], name: str, where: str, noun: str, valid: list[str], advice: str = ""
) -> ImproperlyConfigured:
    choices = choose_from(sorted(it for it in valid if not it.endswith("+")))
    return ImproperlyConfigured(
        f"{name!r} in {where} is not {noun} of {model._meta.label}. {choices}{advice}"
    )


def _is_to_one(field: Any) -> bool:
    return bool(field.related_model and (field.many_to_one or field.one_to_one))


def _can_follow(field: Any) -> bool:
    is_relation = field.related_model and hasattr(field, "path_infos")
    return bool(is_relation) and None not in _joins_of(field.model, field)


def _joins_of(model: type[Model], field: Any) -> Iterator[Any]:
    """The joins that follow `field`. Yields None for one that is not a foreign key or generic."""
    steps = field.path_infos
    if first := _generic_join(model, field):
        yield first
        # Only django-taggit's manager has a further join, from its through model to the tag.
        model, steps = first.model, steps[-1:] if field.many_to_many else ()
    for step in steps:
        key = step.join_field if step.direct else getattr(step.join_field, "field", None)
        if not isinstance(key, ForeignKey):
            yield None
            return
        near, far = (key, key.target_field) if step.direct else (key.target_field, key)
        yield Join(model, near, step.to_opts.model, far)
        model = step.to_opts.model


def _generic_join(model: type[Model], field: Any) -> Join | None:
    # Detect these fields by their attributes, since contenttypes and taggit may not be installed.
    if getattr(field, "use_gfk", False):
        table, names, owner = field.through, ("object_id", "content_type"), concrete(model)
    elif hasattr(field, "object_id_field_name"):
        table, owner = field.related_model, concrete(model) if field.for_concrete_model else model
        names = (field.object_id_field_name, field.content_type_field_name)
    else:
        return None
    object_id, content_type = map(table._meta.get_field, names)
    return Join(model, model._meta.pk, table, object_id, Generic(content_type, owner))
