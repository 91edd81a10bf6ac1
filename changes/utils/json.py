"""JSON for values that may have Django's types."""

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
