"""JSON for values that may have Django's types."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import orjson
from django.core.serializers.json import DjangoJSONEncoder

from changes.client import exact_json

_django_default = DjangoJSONEncoder().default


def to_json(data: Any, option: int | None = None) -> bytes:
    return orjson.dumps(data, _default, option)


def to_exact_json(data: Any, option: int | None = None) -> bytes:
    """Like `to_json`, for a project's values, whose numbers orjson may refuse or write as null."""
    return exact_json.dumps(data, option, _default, True)


def _default(value: Any) -> Any:
    # A shortcut for Decimal, since Django tries four other types first.
    return str(value) if type(value) is Decimal else _django_default(value)


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Sorted, for two objects that were read from JSON."""
    found = [key for key, value in new.items() if old.get(key, ...) != value]
    if old.keys() != new.keys():
        found += old.keys() - new.keys()
    for key, value in new.items():
        # To Python, 1, 1.0 and true are equal.
        if (kind := type(value)) is not str and key not in found:
            is_nested = kind is dict or kind is list
            if kind is not type(old[key]) or (is_nested and _spelt(old[key]) != _spelt(value)):
                found.append(key)
    return sorted(found)


def _spelt(value: Any) -> bytes:
    return exact_json.dumps(value, orjson.OPT_SORT_KEYS)
