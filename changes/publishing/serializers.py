"""Finds the relations that a DRF serializer's fields read."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from django.db.models import ForeignKey, Model
from rest_framework.relations import RelatedField
from rest_framework.serializers import Serializer

from changes.capture import relations
from changes.publishing import lists
from changes.utils.attempts import attempt


def instance_of(serializer: Any) -> Any:
    # There is no request, so a URL is a path.
    return serializer(context={"request": None})


def readable(serializer: Any) -> dict[str, Any]:
    return {name: field for name, field in serializer.fields.items() if not field.write_only}


def is_repeated(serializer: Any) -> bool:
    """Whether it is nested in one like itself. A tree's serializer is, without end."""
    outer = serializer.parent
    while outer is not None:
        if type(outer) is type(serializer) and outer.fields.keys() == serializer.fields.keys():
            return True
        outer = outer.parent
    return False


def shape_of(serializer: Any) -> list[Any]:
    """Its fields' names and sources. Those of a class that a function makes are in no file."""
    found = []
    for name, field in sorted(readable(serializer).items()):
        inner = getattr(field, "child", field)
        is_nested = isinstance(inner, Serializer) and not is_repeated(inner)
        found.append((name, field.source, shape_of(inner) if is_nested else []))
    return found


def relations_of(serializer: Any, model: type[Model]) -> list[str]:
    """What a method field reads is not among them. A snapshot feed notices that by itself."""
    return list(_paths(instance_of(serializer), model, ""))


def joined_by_lists(model: type[Model], paths: Iterable[str]) -> Iterator[str]:
    """Those of `lists.joined_by`, for each of these paths that may end in a list."""
    for path in paths:
        if end := relations.end_of(model, path):
            found, _ = attempt(partial(lists.joined_by, end), (list[str](), None))
            yield from (relations.extend(path, it) for it in found)


def _paths(serializer: Any, model: type[Model], start: str) -> Iterator[str]:
    for field in readable(serializer).values():
        one = getattr(field, "child_relation", field)
        names = [it for it in field.source_attrs if it != "all"]
        names += getattr(one, "slug_field", "").split("__")[:-1]
        path, end = start, model
        for count, name in enumerate(names, 1):
            step = next((it for it in relations.steps_from(end) if it.name == name), None)
            if not step or (count == len(names) and _needs_only_key(field, step)):
                break
            path, end = relations.extend(path, name), step.joins[-1].model
            yield path
        else:
            inner = getattr(field, "child", field)
            if isinstance(inner, Serializer) and not is_repeated(inner):
                yield from _paths(inner, end, path)


def _needs_only_key(field: Any, step: relations.Step) -> bool:
    is_forward = step.is_to_one and isinstance(step.joins[0].near, ForeignKey)
    return is_forward and isinstance(field, RelatedField) and field.use_pk_only_optimization()
