"""Rate limits, which django-ratelimit decides. A view names its limit in `throttle_scope`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from django.conf import settings
from django.core.cache import caches
from django.http import HttpRequest
from django_ratelimit.core import get_usage
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from changes.errors import RetryLater
from changes.utils.chunks import chunks
from feedsite.web import proxies
from feedsite.web.caches.batching import together

if TYPE_CHECKING:
    from rest_framework.views import APIView

# The others count for each address.
PER_USER = {"notes": "account", "reports": "account", "bundles": "organization"}
PERIODS = {"s": "a second", "m": "a minute", "h": "an hour", "d": "a day"}
BATCH = 200


def spend(request: HttpRequest, scope: str) -> None:
    """Counts the request, and raises RetryLater if its client is over the limit."""
    who = str(request.user) if scope in PER_USER else proxies.bucket(request.META["REMOTE_ADDR"])
    if refusal := spend_each([who], scope)[0]:
        raise refusal


def spend_each(clients: Sequence[str], scope: str) -> list[RetryLater | None]:
    """Counts a request for each, together. Gives the refusal of each that is over its limit."""
    if not settings.RATELIMIT_ENABLE:
        return [None] * len(clients)
    # A cache that was first looked up inside `together` would be dropped, with its connection.
    caches[settings.RATELIMIT_USE_CACHE]
    count = partial(_count, scope, settings.RATE_LIMITS[scope])
    return [refusal for batch in chunks(clients, BATCH) for refusal in together(count, batch)]


def _count(scope: str, rate: str, client: str) -> RetryLater | None:
    # The readers of a shared read have no request, which only the key function would look at.
    count = partial(get_usage, None, scope, key=lambda *_: client, rate=rate, increment=True)
    # There is no answer if a store failed between `add` and `incr`. The next store then counts.
    usage = count() or count()
    if not usage or not usage["should_limit"]:
        return None
    # A window includes its last second.
    seconds = max(usage["time_left"], 0) + 1
    limit = f"{usage['limit']} {scope} {PERIODS[rate[-1]]} per {PER_USER.get(scope, 'address')}"
    message = f"The limit is {limit}. Try again in {seconds} s."
    return RetryLater(message, code="rate_limited", status=429, seconds=seconds)


def scope_of(view: object) -> str:
    return getattr(view, "throttle_scope", "reads")


class Throttle(BaseThrottle):
    def allow_request(self, request: Request, view: "APIView") -> bool:
        spend(request, scope_of(view))
        return True
