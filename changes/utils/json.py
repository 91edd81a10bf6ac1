from typing import Any

import orjson
from django.core.serializers.json import DjangoJSONEncoder

_django_types = DjangoJSONEncoder().default


def to_json(data: Any, option: int | None = None) -> bytes:
    return orjson.dumps(data, _django_types, option)
