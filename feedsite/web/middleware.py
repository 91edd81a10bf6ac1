"""The first middleware: request ids, limits on size, common headers and the log."""

import logging
import time
from collections.abc import Callable

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.response import SimpleTemplateResponse
from django.urls import get_resolver

from changes.errors import Refusal
from changes.utils.ids import new_id
from changes.views.waiting import HOLD
from feedsite.ops import metrics
from feedsite.web import errors, proxies
from feedsite.web.errors import REQUEST_ID

logger = logging.getLogger(__name__)

MAX_BODY = 64 * 1024
BROWSER_PATHS = ("/admin", "/static/")

Handler = Callable[[HttpRequest], HttpResponseBase]


def body_limit(path: str) -> int:
    return settings.DATA_UPLOAD_MAX_MEMORY_SIZE if path.startswith("/admin") else MAX_BODY


def edge(with_middleware: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        started = time.perf_counter()
        identify(request)
        try:
            _check_body(request)
            # Sessions and CSRF would cost API paths time, and could put a cookie in a shared cache.
            browser = request.path_info.startswith(BROWSER_PATHS)
            response = with_middleware(request) if browser else _call_view(request)
        except Exception as error:
            response = errors.respond(request, error)
        return finish(request, response, time.perf_counter() - started)

    return middleware


def identify(request: HttpRequest) -> None:
    if REQUEST_ID not in request.META:
        request.META[REQUEST_ID] = new_id("req")
    if "feedsite.scheme" not in request.META:
        proxies.apply(request.META)


def finish(request: HttpRequest, response: HttpResponseBase, took: float = 0) -> HttpResponseBase:
    meta = request.META
    response["X-Request-ID"] = meta[REQUEST_ID]
    response["X-Content-Type-Options"] = "nosniff"
    response.setdefault("Cache-Control", "no-store")
    if settings.SECURE_HSTS_SECONDS:
        response["Strict-Transport-Security"] = f"max-age={settings.SECURE_HSTS_SECONDS}"
    if request.method in ("GET", "HEAD", "OPTIONS") and not request.path_info.startswith("/admin"):
        response["Access-Control-Allow-Origin"] = "*"
        response["Access-Control-Expose-Headers"] = "Retry-After, X-Request-ID"

    # Neither headers nor the query string are logged: a key could be in either.
    outcome = "waiting" if meta.get(HOLD) else response.status_code
    line = (meta[REQUEST_ID], meta["REMOTE_ADDR"], request.method, request.path[:300], outcome)
    logger.info("%s %s %s %r %s %.1fms", *line, took * 1000)
    route = request.resolver_match.route if request.resolver_match else "other"
    metrics.count_request("admin" if route.startswith("admin") else route, outcome, took)
    return response


def _check_body(request: HttpRequest) -> None:
    length, limit = request.META.get("CONTENT_LENGTH"), body_limit(request.path_info)
    if length and length.isdecimal() and int(length) > limit:
        raise Refusal(f"The request is over {limit // 1024} KiB.", code="too_large", status=413)
    # Under WSGI, Django reads a chunked body as an empty one.
    if not length and "HTTP_TRANSFER_ENCODING" in request.META:
        message = "This server needs a Content-Length header."
        raise Refusal(message, code="length_required", status=411)


def _call_view(request: HttpRequest) -> HttpResponseBase:
    match = request.resolver_match = get_resolver().resolve(request.path_info)
    if request.method == "OPTIONS" and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in request.META:
        if request.META["HTTP_ACCESS_CONTROL_REQUEST_METHOD"] not in ("GET", "HEAD"):
            raise Refusal("Other origins may only read.", code="forbidden", status=403)
        return HttpResponse(status=204, headers={"Access-Control-Allow-Headers": "*"})
    response: HttpResponseBase = match.func(request, *match.args, **match.kwargs)
    return response.render() if isinstance(response, SimpleTemplateResponse) else response
