"""JSON at orjson's speed, with whole numbers of any size kept exactly."""

import json
from contextlib import suppress
from decimal import Decimal
from typing import Any

import orjson

DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# orjson rounds a whole number past 64 bits, which has 20 digits or more, or 19 if it is negative.
LONG_NUMBER = b"0" * 19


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


def dumps(value: Any, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, option=option)
    except TypeError:
        return orjson.dumps(_with_fragments(value), option=option)


def _with_fragments(value: Any) -> Any:
    """With the values that orjson refuses as text: long numbers, and half a surrogate pair."""
    if isinstance(value, dict):
        return {name: _with_fragments(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_with_fragments(item) for item in value]
    if isinstance(value, int) and value.bit_length() >= 64:
        return orjson.Fragment(f"{Decimal(value):f}")
    if isinstance(value, str):
        try:
            return orjson.Fragment(orjson.dumps(value))
        except TypeError:
            return orjson.Fragment(json.dumps(value))
    return value
