from django.conf import settings
from django.http import Http404, HttpResponse
from django.utils.crypto import constant_time_compare
from prometheus_client import CONTENT_TYPE_LATEST
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.feeds import registry
from changes.log import backlog
from feedsite.ops import metrics


class Health(APIView):
    # A load balancer must not take a busy address for a dead node.
    throttle_classes = ()

    def get(self, request: Request) -> Response:
        for feed in registry.values():
            backlog.check(feed)
        return Response({"status": "ok"})


class Metrics(APIView):
    def get(self, request: Request) -> HttpResponse:
        if not settings.METRICS_TOKEN:
            raise Http404
        given = request.headers.get("Authorization", "")
        if not constant_time_compare(given, f"Bearer {settings.METRICS_TOKEN}"):
            message = "Send FEEDSITE_METRICS_TOKEN as: Authorization: Bearer TOKEN."
            raise Refusal(message, code="unauthorized", status=401)
        return HttpResponse(metrics.render(), content_type=CONTENT_TYPE_LATEST)
