"""Rate limits. A view names its limit in `throttle_scope`."""

from typing import TYPE_CHECKING

from django.conf import settings
from django.http import HttpRequest
from django_ratelimit.core import get_usage
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from feedsite.web import proxies
from feedsite.web.errors import RetryLater

if TYPE_CHECKING:
    from rest_framework.views import APIView

# Marks the further reads of a long poll, which was counted when it arrived.
COUNTED = "feedsite.counted"
PER_ACCOUNT = ("notes", "reports")
PERIODS = {"s": "a second", "m": "a minute", "h": "an hour", "d": "a day"}


def spend(request: HttpRequest, scope: str) -> None:
    if not settings.RATELIMIT_ENABLE or COUNTED in request.META:
        return
    unit = "account" if scope in PER_ACCOUNT else "address"
    who = str(request.user) if scope in PER_ACCOUNT else proxies.bucket(request.META)
    rate = settings.RATE_LIMITS[scope]
    usage = get_usage(request, group=scope, key=lambda *_: who, rate=rate, increment=True)
    if usage["should_limit"]:
        # The window includes its last second.
        seconds = max(usage["time_left"], 0) + 1
        limit = f"{rate[:-2]} {scope} {PERIODS[rate[-1]]} per {unit}"
        message = f"The limit is {limit}. Try again in {seconds} s."
        raise RetryLater(message, code="rate_limited", status=429, seconds=seconds)


class Throttle(BaseThrottle):
    def allow_request(self, request: Request, view: "APIView") -> bool:
        spend(request, getattr(view, "throttle_scope", "reads"))
        return True
