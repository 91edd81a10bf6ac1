import time

from django.conf import settings
from django.http import Http404, HttpResponse
from django.utils.crypto import constant_time_compare
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.utils.tokens import bearer_token
from feedsite.ops import health, metrics
from notes.utils.keys import unauthorized

# In request.META: when `serve` got the request, by the monotonic clock.
ARRIVED = "feedsite.arrived"


class Health(APIView):
    # A load balancer must not take a busy address for a dead node.
    throttle_classes = ()

    def get(self, request: Request) -> Response:
        health.check(request.META.get(ARRIVED, time.monotonic()))
        return Response({"status": "ok"})


class Metrics(APIView):
    def get(self, request: Request) -> HttpResponse:
        if not settings.METRICS_TOKEN:
            raise Http404
        if not constant_time_compare(bearer_token(request), settings.METRICS_TOKEN):
            message = "Send FEEDSITE_METRICS_TOKEN as: Authorization: Bearer TOKEN."
            raise unauthorized(message)
        return metrics.respond()
