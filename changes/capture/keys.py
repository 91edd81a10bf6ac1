"""A record's primary key as text. A key here is a tuple, with a value for each of its columns."""

import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from decimal import MAX_PREC, Context, Decimal
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import orjson
from django.core.exceptions import ValidationError
from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.models import AutoField, BigAutoField, F, Model, QuerySet

from changes.feeds import Source
from changes.utils.among import AmongIntegers

# Between the columns of a composite key.
SEPARATOR = "\x1f"
# Column types whose values Python and both databases spell alike.
PLAIN_TYPES = re.compile(r"(integer|(big|small)(int|serial)|serial|varchar|char|text|uuid)\b")
AUTO_FIELDS = (AutoField, BigAutoField)
TEXT_TYPES = re.compile("text|(var)?char")
# In bytes. A longer row id would not fit in an index of PostgreSQL.
LONGEST_ROW_ID = 2000

Key = tuple[Any, ...]


def key_fields(model: type[Model]) -> list[Any]:
    return list(model._meta.pk_fields)


def key_of(model: type[Model], record: Model) -> Key:
    return tuple([getattr(record, field.attname) for field in model._meta.pk_fields])


def row_id(model: type[Model], key: Key) -> str:
    """A key as text that is the same on both databases. `parse` reverses it."""
    fields = model._meta.pk_fields
    if len(fields) == 1:
        return as_text(fields[0], *key)
    return orjson.dumps([as_text(*pair) for pair in zip(fields, key, strict=True)]).decode()


def as_text(field: Any, value: Any) -> str:
    """One column's value as text. The field's `to_python` reverses it."""
    if type(value) in (int, str, UUID):
        return str(value)
    return str(field.value_to_string(SimpleNamespace(**{field.attname: _normal(value)})))


def _normal(value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    return value.normalize(Context(prec=MAX_PREC)) if isinstance(value, Decimal) else value


def row_id_of(model: type[Model], record: Model) -> str:
    fields = model._meta.pk_fields
    if len(fields) == 1:
        return as_text(fields[0], getattr(record, fields[0].attname))
    return row_id(model, key_of(model, record))


def parse(model: type[Model], text: str) -> Key | None:
    """The key for a row id. None if the model's key has since changed its type or columns."""
    fields = key_fields(model)
    try:
        texts = [text] if len(fields) == 1 else orjson.loads(text)
        return tuple([field.to_python(part) for field, part in zip(fields, texts, strict=True)])
    except (TypeError, ValueError, ValidationError):
        return None


def parse_all(model: type[Model], row_ids: Iterable[str]) -> list[Key]:
    """Without those that `parse` cannot read."""
    return list(filter(None, (parse(model, text) for text in row_ids)))


def is_plain(model: type[Model]) -> bool:
    return all(PLAIN_TYPES.match(str(f.db_type(connection))) for f in key_fields(model))


def may_be_too_long(model: type[Model]) -> bool:
    """Whether a row id could pass `LONGEST_ROW_ID`, at up to six bytes for a character."""
    texts = [f for f in key_fields(model) if TEXT_TYPES.match(str(f.db_type(connection)))]
    return sum(6 * (f.max_length or LONGEST_ROW_ID) for f in texts) > LONGEST_ROW_ID - 200


def is_too_long(row_id: str) -> bool:
    return len(row_id.encode()) > LONGEST_ROW_ID


def row_key(model: type[Model], key: Key) -> str:
    """A key as text in the way that a trigger spells it, provided that the key `is_plain`."""
    return row_keys(model, [key])[0]


def row_keys(model: type[Model], keys: Iterable[Key]) -> list[str]:
    fields, database = key_fields(model), connections[DEFAULT_DB_ALIAS]
    return [
        SEPARATOR.join(
            [str(f.get_db_prep_value(v, database)) for f, v in zip(fields, key, strict=True)]
        )
        for key in keys
    ]


def columns(model: type[Model]) -> list[str]:
    return [field.attname for field in key_fields(model)]


def having(records: QuerySet[Any], keys: Collection[Key]) -> QuerySet[Any]:
    values = [key if len(key) > 1 else key[0] for key in keys]
    if type(records.model._meta.pk) in AUTO_FIELDS and set(map(type, values)) == {int}:
        return records.filter(AmongIntegers(F("pk"), tuple(values)))
    return records.filter(pk__in=values)


def after(records: QuerySet[Any], key: Key) -> QuerySet[Any]:
    return records.filter(pk__gt=key if len(key) > 1 else key[0])


def stored(source: Source, row_ids: Iterable[str]) -> set[str]:
    """The subset of `row_ids` that the source's table holds."""
    if not (wanted := parse_all(source.model, row_ids)):
        return set()
    found = having(source.records().order_by(), wanted).values_list(*columns(source.model))
    return {row_id(source.model, key) for key in found}
