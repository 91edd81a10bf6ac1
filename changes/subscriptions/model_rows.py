"""Fills a model's fields from a record's `data`."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from decimal import Context, Decimal
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from changes.errors import Refusal, choose_from
from changes.feeds import Source
from changes.publishing import schemas
from changes.publishing.documents import plain

ABSENT: Any = object()
# What a value can cause in a field's conversion.
OF_A_VALUE = (ValidationError, ArithmeticError, AttributeError, TypeError, ValueError)


class Misfit(ValueError):
    """Its argument is the field that cannot hold a value."""


class Rows:
    def __init__(self, model: type[models.Model], fields: list[Any] | None = None) -> None:
        """`fields` are those to fill: by default all that can be."""
        self.model, self.key = model, model._meta.pk
        self.fields = _fillable(model) if fields is None else fields
        self.names = [it.attname for it in self.fields]
        self.stamped = [
            it.name
            for it in self.fields
            if getattr(it, "auto_now", False) or getattr(it, "auto_now_add", False)
        ]
        self.converters = [_converter(it) for it in self.fields]

    @classmethod
    def of(cls, model: type[models.Model], source: Source) -> "Rows":
        """A published model's keys are known, so the other fields are left to the project."""
        if not source.publication:
            return cls(model)
        keys = dict(_keys(schemas.of_publication(source.publication)))
        unknown = tuple(f"{name}_" for name, is_known in keys.items() if not is_known)

        def is_filled(field: Any) -> bool:
            return field.name in keys or field.attname in keys or field.name.startswith(unknown)

        for it in _fillable(model):
            if not (
                is_filled(it) or it.null or it.blank or it.has_default() or it.has_db_default()
            ):
                raise Refusal(
                    f"No key of the data fills {model.__name__}.{it.name}, and that has no default."
                    f" {choose_from(keys)}"
                )
        return cls(model, list(filter(is_filled, _fillable(model))))

    def values(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """By attribute. A field that `data` lacks is left out."""
        found = {}
        for field, name, convert in zip(self.fields, self.names, self.converters, strict=True):
            if (value := data.get(name, ABSENT)) is ABSENT:
                given = _nested(data, name)
                if name != field.name:
                    given += _nested(data, field.name)
                if not given:
                    continue
                # A null `shipping` must not hide the city in `shipping_address`.
                for value in given:
                    if value is not None:
                        break
            if value is None:
                found[name] = "" if field.empty_strings_allowed and not field.null else None
                continue
            try:
                found[name] = convert(value)
            except OF_A_VALUE as error:
                raise Misfit(field) from error
        return found

    def data(self, row: tuple[Any, ...]) -> dict[str, Any]:
        """For the values of `names`. Filling the fields from this gives those values again."""
        return dict(zip(self.names, map(plain, self.fields, row), strict=True))

    def is_equal(self, stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
        there, wanted = self.values(stored), self.values(given)
        for field in (it for it in self.fields if it.name not in self.stamped):
            if field.attname not in wanted and not (
                callable(field.default) or field.has_db_default()
            ):
                wanted[field.attname] = field.get_default()
        return all(there[name] == value for name, value in wanted.items())


def _fillable(model: type[models.Model]) -> list[Any]:
    every: Any = model._meta.concrete_fields
    return [it for it in every if not (it.primary_key or it.generated)]


def _keys(schema: schemas.Schema, start: str = "") -> Iterator[tuple[str, bool]]:
    """Each name that could fill a field, and whether its value's shape is known."""
    for name, it in schema.get("properties", {}).items():
        yield start + name, bool(it)
        yield from _keys(it, f"{start}{name}_")


def _nested(data: Mapping[str, Any], name: str) -> list[Any]:
    """Each value that `name` may mean.

    `customer_email` finds the email in `data["customer"]`, and None if that is null.
    """
    if name in data:
        return [data[name]]
    found: list[Any] = []
    for key, inner in data.items():
        if isinstance(inner, dict | None) and name.startswith(f"{key}_"):
            found += [None] if inner is None else _nested(inner, name[len(key) + 1 :])
    return found


def _converter(field: Any) -> Callable[[Any], Any]:
    """It gives the value as the field will have it when it is read back."""
    if isinstance(field, models.DecimalField):
        step, digits = Decimal(1).scaleb(-field.decimal_places), Context(prec=field.max_digits)
        return lambda value: field.to_python(value).quantize(step, context=digits)
    if isinstance(field, models.DateTimeField) and not settings.USE_TZ:
        return lambda value: _local(field.to_python(value))
    if type(field).to_python in (models.CharField.to_python, models.TextField.to_python):
        return _text
    convert: Callable[[Any], Any] = field.to_python
    return convert


def _text(value: object) -> str:
    # Django would store its Python `repr`.
    if isinstance(value, dict | list):
        raise TypeError("An object or a list needs a JSONField.")
    return str(value)


def _local(moment: datetime) -> datetime:
    return moment.astimezone().replace(tzinfo=None) if moment.tzinfo else moment
