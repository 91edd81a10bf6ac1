import json
import math
from dataclasses import fields, is_dataclass
from datetime import datetime
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import orjson
from django.core.serializers.json import DjangoJSONEncoder

_django_types = DjangoJSONEncoder().default
NEVER_NAN = frozenset([str, int, bool, NoneType, Decimal, datetime, UUID])


def to_json(data: Any, option: int | None = None) -> bytes:
    return orjson.dumps(data, _django_types, option)


def to_exact_json(data: Any, option: int | None = None) -> bytes:
    """Also for numbers that orjson refuses or writes as null. NaN and infinities become strings."""
    try:
        text = orjson.dumps(data, _django_types, option)
        if b"null" not in text or not _may_hide_number(data):
            return text
    except TypeError:
        pass
    return to_json(_exact(data), option)


def from_exact_json(text: str) -> Any:
    """orjson would round a whole number past 64 bits, and int() refuses one past 4,300 digits."""
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))


def _may_hide_number(value: Any) -> bool:
    """Whether a null in its JSON may stand for NaN or an infinity, and not for None."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return not math.isfinite(value) if isinstance(value, float) else is_dataclass(value)
    return any(_may_hide_number(it) for it in value if type(it) not in NEVER_NAN)


def _exact(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 64 else orjson.Fragment(f"{Decimal(value):f}")
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {name: _exact(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item) for item in value]
    if is_dataclass(value):
        names = [field.name for field in fields(value) if not field.name.startswith("_")]
        return {name: _exact(getattr(value, name)) for name in names}
    return value
