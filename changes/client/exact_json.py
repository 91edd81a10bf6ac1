"""JSON at orjson's speed, with whole numbers of any size kept exactly."""

import json
from decimal import Decimal
from typing import Any

import orjson

DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# orjson rounds a whole number past 64 bits, which has at least this many digits.
LONG_NUMBER = b"0" * 19


def loads(text: str | bytes) -> Any:
    raw = text.encode() if isinstance(text, str) else text
    if LONG_NUMBER not in raw.translate(DIGITS_TO_ZEROS):
        try:
            return orjson.loads(raw)
        except orjson.JSONDecodeError:
            pass
    # int() alone refuses more than 4,300 digits.
    return json.loads(raw, parse_int=lambda digits: int(Decimal(digits)))


def dumps(value: Any, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, option=option)
    except TypeError:
        return orjson.dumps(_spelt_out(value), option=option)


def _spelt_out(value: Any) -> Any:
    """With the values that orjson refuses as text: long numbers, and half a surrogate pair."""
    if isinstance(value, dict):
        return {name: _spelt_out(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    if isinstance(value, int) and value.bit_length() >= 64:
        return orjson.Fragment(f"{Decimal(value):f}")
    if isinstance(value, str) and any("\ud800" <= it <= "\udfff" for it in value):
        return orjson.Fragment(json.dumps(value))
    return value
