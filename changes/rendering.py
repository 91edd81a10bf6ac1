"""Every answer is JSON, whatever the request's Accept header says."""

from collections.abc import Iterable
from typing import Any

import orjson
from django.core.serializers.json import DjangoJSONEncoder
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

_django_types = DjangoJSONEncoder().default


def to_json(data: Any) -> bytes:
    return orjson.dumps(data, default=_django_types)


class JSONRenderer(BaseRenderer):
    media_type = "application/json"
    format = "json"
    charset = None

    def render(self, data: Any, *args: Any, **kwargs: Any) -> bytes:
        return to_json(data)


class IgnoreAccept(DefaultContentNegotiation):
    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type
