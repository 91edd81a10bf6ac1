"""Rate limits. A view names its limit in `throttle_scope`."""

import time
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from django.conf import settings
from django.http import HttpRequest
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from changes.errors import RetryLater
from changes.utils.chunks import chunks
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
    who = str(request.user) if scope in PER_USER else proxies.bucket(request.META["REMOTE_ADDR"])
    if refusal := spend_each([who], scope)[0]:
        raise refusal


def spend_each(clients: Sequence[str], scope: str) -> list[RetryLater | None]:
    """Counts a request for each, together. Gives the refusal of each that is over its limit."""
    if not settings.RATE_LIMITS_ON:
        return [None] * len(clients)
    most, _, letter = settings.RATE_LIMITS[scope].partition("/")
    (length, period), now = PERIODS[letter], int(time.time())
    asked, left, waits = Counter(clients), {}, {}
    for chunk in chunks(asked, 200):
        amounts = {}
        for who in chunk:
            # Each client's windows start at a moment of its own, so that not all return at once.
            window, spent = divmod(now - zlib.crc32(who.encode()), length)
            amounts[f"feedsite:{scope}:{who}:{length}:{window}"] = asked[who]
            waits[who] = length - spent
        for who, total in zip(chunk, counters.count(amounts, length + 5), strict=True):
            left[who] = int(most) - total + asked[who]

    def refusal(who: str) -> RetryLater | None:
        left[who] -= 1
        if left[who] >= 0:
            return None
        limit = f"{most} {scope} {period} per {PER_USER.get(scope, 'address')}"
        message = f"The limit is {limit}. Try again in {waits[who]} s."
        return RetryLater(message, code="rate_limited", status=429, seconds=waits[who])

    return list(map(refusal, clients))


def scope_of(view: object) -> str:
    return getattr(view, "throttle_scope", "reads")


class Throttle(BaseThrottle):
    def allow_request(self, request: Request, view: "APIView") -> bool:
        spend(request, scope_of(view))
        return True
