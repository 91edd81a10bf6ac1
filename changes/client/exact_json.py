"""JSON at orjson's speed, with whole numbers of any size kept exactly."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import datetime
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import orjson

DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# orjson rounds a whole number past 64 bits, which has 20 digits or more, or 19 if it is negative.
LONG_NUMBER = b"0" * 19
NEVER_NAN = frozenset([str, int, bool, NoneType, Decimal, datetime, UUID])
SURROGATE = re.compile("[\ud800-\udfff]")


def loads(text: str | bytes) -> Any:
    raw = text.encode() if isinstance(text, str) else text
    if not _may_exceed_64_bits(raw):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(raw)
    try:
        return json.loads(raw)
    except ValueError:
        # int() alone refuses more than 4,300 digits.
        return json.loads(raw, parse_int=lambda digits: int(Decimal(digits)))


def _may_exceed_64_bits(raw: bytes) -> bool:
    zeros = raw.translate(DIGITS_TO_ZEROS)
    return LONG_NUMBER in zeros and (b"0" + LONG_NUMBER in zeros or b"-" + LONG_NUMBER in zeros)


def dumps(
    value: Any,
    option: int | None = None,
    default: Callable[[Any], Any] | None = None,
    is_strict: bool = False,
) -> bytes:
    """Encode JSON, with NaN and infinities as strings. Escapes surrogates unless `is_strict`."""
    try:
        text = orjson.dumps(value, default, option)
        if b"null" not in text or not _may_hide_number(value):
            return text
    except TypeError:
        pass
    return orjson.dumps(_exact(value, is_strict), default, option)


def _may_hide_number(value: Any) -> bool:
    """Whether a null in the JSON of `value` may stand for NaN or an infinity, and not for None."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return not math.isfinite(value) if isinstance(value, float) else is_dataclass(value)
    return any(_may_hide_number(it) for it in value if type(it) not in NEVER_NAN)


def _exact(value: Any, is_strict: bool) -> Any:
    """A copy in which the values that orjson would refuse or garble are JSON text already."""
    if isinstance(value, str):
        is_plain = is_strict or not SURROGATE.search(value)
        return value if is_plain else orjson.Fragment(json.dumps(value))
    if isinstance(value, int):
        return value if value.bit_length() < 64 else orjson.Fragment(f"{Decimal(value):f}")
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if is_dataclass(value):
        names = [field.name for field in fields(value) if not field.name.startswith("_")]
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, dict):
        return {name: _exact(member, is_strict) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item, is_strict) for item in value]
    return value
