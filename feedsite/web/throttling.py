"""Rate limits. A view names its limit in `throttle_scope`."""

import time
import zlib
from typing import TYPE_CHECKING

from django.conf import settings
from django.http import HttpRequest
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from changes.errors import RetryLater
from feedsite.web import proxies
from feedsite.web.counters import Counters

if TYPE_CHECKING:
    from rest_framework.views import APIView

# The others count for each address.
PER_USER = {"notes": "account", "reports": "account", "bundles": "organization"}
PERIODS = {
    "s": (1, "a second"),
    "m": (60, "a minute"),
    "h": (3600, "an hour"),
    "d": (86400, "a day"),
}

counters = Counters(settings.DATA_DIR / "limits.sqlite3", settings.REDIS_URL)


def spend(request: HttpRequest, scope: str) -> None:
    if not settings.RATE_LIMITS_ON:
        return
    unit = PER_USER.get(scope, "address")
    who = str(request.user) if scope in PER_USER else proxies.bucket(request.META)
    most, _, letter = settings.RATE_LIMITS[scope].partition("/")
    length, period = PERIODS[letter]
    # Each client's windows start at a moment of its own, so that not all return at once.
    window, spent = divmod(int(time.time()) - zlib.crc32(who.encode()), length)
    if counters.count(f"feedsite:{scope}:{who}:{length}:{window}", length + 5) > int(most):
        seconds = length - spent
        message = f"The limit is {most} {scope} {period} per {unit}. Try again in {seconds} s."
        raise RetryLater(message, code="rate_limited", status=429, seconds=seconds)


class Throttle(BaseThrottle):
    def allow_request(self, request: Request, view: "APIView") -> bool:
        spend(request, getattr(view, "throttle_scope", "reads"))
        return True
