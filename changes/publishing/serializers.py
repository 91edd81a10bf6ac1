"""Finds the relations that a DRF serializer's fields read."""

from collections.abc import Iterator
from typing import Any

from django.db.models import ForeignKey, Model
from rest_framework.relations import RelatedField
from rest_framework.serializers import Serializer

from changes.capture import relations


def instance_of(serializer: Any) -> Any:
    # There is no request, so a URL is a path.
    return serializer(context={"request": None})


def relations_of(serializer: Any, model: type[Model]) -> list[str]:
    """What a method field reads is not among them. A snapshot feed notices that by itself."""
    return list(_paths(instance_of(serializer), model, ""))


def _paths(serializer: Any, model: type[Model], start: str) -> Iterator[str]:
    for field in serializer.fields.values():
        if field.write_only:
            continue
        path, end = start, model
        for count, name in enumerate(field.source_attrs, 1):
            step = next((it for it in relations.steps_from(end) if it.name == name), None)
            if not step or (count == len(field.source_attrs) and _needs_only_key(field, step)):
                break
            path, end = relations.extend(path, name), step.joins[-1].model
            yield path
        else:
            if isinstance(inner := getattr(field, "child", field), Serializer):
                yield from _paths(inner, end, path)


def _needs_only_key(field: Any, step: relations.Step) -> bool:
    is_forward = step.is_to_one and isinstance(step.joins[0].near, ForeignKey)
    return is_forward and isinstance(field, RelatedField) and field.use_pk_only_optimization()
