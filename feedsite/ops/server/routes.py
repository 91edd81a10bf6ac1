"""The feeds whose readers share reads, and the short way to their views."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.middleware.clickjacking import XFrameOptionsMiddleware
from django.middleware.security import SecurityMiddleware
from django.urls import ResolverMatch, resolve
from rest_framework.permissions import AllowAny
from rest_framework.response import Response

from changes.feeds import feed_at
from feedsite.web import throttling
from feedsite.web.middleware import Handler, common
from feedsite.web.restore_gate import FEEDS, RestoreGate


class Route(NamedTuple):
    match: ResolverMatch
    throttle_scope: str
    handler: Handler


def public_feeds() -> Iterator[tuple[str, Route]]:
    for path in FEEDS:
        feed = feed_at(match := resolve(path))
        if feed and [*feed.permission_classes] == [AllowAny] and not feed.scope_for:
            route = Route(match, throttling.scope_of(feed.view), _handler(match))
            yield (settings.FORCE_SCRIPT_NAME or "") + path, route


def _handler(match: ResolverMatch) -> Handler:
    """The other middleware acts on cookies, origins or other paths. A shared read has none."""

    def view(request: HttpRequest) -> HttpResponseBase:
        response: HttpResponseBase = match.func(request)
        return response.render() if isinstance(response, Response) else response

    layers: list[Any] = [XFrameOptionsMiddleware, RestoreGate, SecurityMiddleware, common]
    return reduce(lambda inner, layer: layer(inner), layers, view)
