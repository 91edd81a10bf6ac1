"""Reads JSON from outside, refusing what would be silently changed or lost."""

import json
import math
from collections import Counter
from typing import Any


def parse_json(source: bytes | str) -> Any:
    """Raises ValueError. Bytes may be UTF-8 or UTF-16, with or without a byte-order mark."""
    text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
    try:
        return _decoder.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the member {name[:80]!r} is given more than once.")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number.")
    return number


# Not orjson, which rounds integers past 64 bits.
_decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
