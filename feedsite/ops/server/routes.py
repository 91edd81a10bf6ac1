"""The feeds that the event loop serves, and whether their readers may share reads.

A shared read sees nothing of a reader but the query. So readers share only if all that stands
between them and the view is known to treat them alike.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.urls import ResolverMatch, resolve
from django.utils.module_loading import import_string
from rest_framework.permissions import AllowAny
from rest_framework.response import Response

from changes.feeds import Feed, feed_at
from feedsite.web import throttling
from feedsite.web.middleware import Handler
from feedsite.web.restore_gate import FEEDS

logger = logging.getLogger(__name__)

# These do the same for every reader of a feed, so a shared read runs them once.
SAME_FOR_ALL = {
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "feedsite.web.middleware.common",
    "feedsite.web.restore_gate.RestoreGate",
}
# These do nothing to a GET of a feed, so a shared read skips them.
NOT_FOR_FEEDS = {
    "django.middleware.csrf.CsrfViewMiddleware",
    "feedsite.web.browser.AppendSlash",
    "feedsite.web.browser.Logins",
    "feedsite.web.browser.Messages",
    "feedsite.web.browser.Sessions",
    "feedsite.web.browser.StaticFiles",
    "feedsite.web.middleware.OtherOrigins",
}


class Route(NamedTuple):
    match: ResolverMatch
    throttle_scope: str
    # None if each reader needs a read of its own, through all the middleware.
    shared_handler: Handler | None


def feed_routes() -> Iterator[tuple[str, Route]]:
    for path in FEEDS:
        if feed := feed_at(match := resolve(path)):
            if causes := ", ".join(_may_tell_readers_apart(feed)):
                logger.info("Readers of %s share no reads, because of %s.", path, causes)
            handler = None if causes else _shared_handler(match)
            route = Route(match, throttling.scope_of(feed.view), handler)
            yield (settings.FORCE_SCRIPT_NAME or "") + path, route


def _may_tell_readers_apart(feed: Feed) -> Iterator[str]:
    yield from (name for name in settings.MIDDLEWARE if name not in SAME_FOR_ALL | NOT_FOR_FEEDS)
    if [*feed.permission_classes] != [AllowAny]:
        yield "its permission classes"
    if feed.view.authentication_classes:
        yield "its authentication classes"
    # The server does this class's work for each reader of a shared read.
    if [*feed.view.throttle_classes] != [throttling.Throttle]:
        yield "its throttle classes"
    if feed.scope_for:
        yield "its scope_for"


def _shared_handler(match: ResolverMatch) -> Handler:
    def view(request: HttpRequest) -> HttpResponseBase:
        response: HttpResponseBase = match.func(request)
        return response.render() if isinstance(response, Response) else response

    handler: Handler = view
    for name in reversed(settings.MIDDLEWARE):
        if name in SAME_FOR_ALL:
            handler = import_string(name)(handler)
    return handler
