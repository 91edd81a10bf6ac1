"""The first middleware: request ids, limits on size, common headers and the log."""

import time
from collections.abc import Callable

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.deprecation import MiddlewareMixin

from changes.errors import Refusal
from changes.utils.ids import new_id
from changes.views.watcher import read_context_of
from feedsite.directory.spiffe import bundles
from feedsite.web import errors, pages, proxies, request_log
from feedsite.web.browser import is_admin
from feedsite.web.errors import REQUEST_ID

MAX_BODY = 64 * 1024

Handler = Callable[[HttpRequest], HttpResponseBase]


def body_limit(request: HttpRequest) -> int:
    if request.path_info.startswith("/v1/bindings/"):
        return bundles.MAX_BYTES
    return settings.DATA_UPLOAD_MAX_MEMORY_SIZE if is_admin(request) else MAX_BODY


def common(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        started = time.perf_counter()
        identify(request)
        if not is_admin(request):
            # Given a malformed CSRF cookie, Django would set a new one on a cacheable answer.
            request.META.pop("HTTP_COOKIE", None)
        refusal = _refuse_body(request)
        response = errors.respond(request, refusal) if refusal else get_response(request)
        return finish(request, response, time.perf_counter() - started)

    return middleware


def identify(request: HttpRequest) -> None:
    if REQUEST_ID not in request.META:
        request.META[REQUEST_ID] = new_id("req")
    if proxies.SCHEME not in request.META:
        proxies.apply(request.META)


def finish(request: HttpRequest, response: HttpResponseBase, took: float = 0) -> HttpResponseBase:
    meta = request.META
    response["X-Request-ID"] = meta[REQUEST_ID]
    response["X-Content-Type-Options"] = "nosniff"
    response.setdefault("Cache-Control", "no-store")
    if settings.SECURE_HSTS_SECONDS:
        response["Strict-Transport-Security"] = f"max-age={settings.SECURE_HSTS_SECONDS}"
    if is_admin(request):
        response.setdefault("Content-Security-Policy", pages.ADMIN_POLICY)
    elif request.method in ("GET", "HEAD", "OPTIONS"):
        response["Access-Control-Allow-Origin"] = "*"
        response["Access-Control-Expose-Headers"] = "Retry-After, X-Request-ID"

    # The server logs each reader of a feed itself, since readers may share one response.
    if not read_context_of(request):
        asked = (meta[REQUEST_ID], meta["REMOTE_ADDR"], str(request.method), request.path)
        write = meta.get(request_log.WRITER, request_log.write_lines)
        request_log.record(*asked, request.resolver_match, response.status_code, took, write=write)
    return response


def _refuse_body(request: HttpRequest) -> Refusal | None:
    length, limit = request.META.get("CONTENT_LENGTH"), body_limit(request)
    if length and length.isdecimal() and int(length) > limit:
        return Refusal(f"The request is over {limit // 1024} KiB.", code="too_large", status=413)
    # Under WSGI, Django reads a chunked body as an empty one.
    if not length and "HTTP_TRANSFER_ENCODING" in request.META:
        message = "This server needs a Content-Length header."
        return Refusal(message, code="length_required", status=411)
    return None


class OtherOrigins(MiddlewareMixin):
    """A browser on another origin may read the API, and nothing more."""

    def process_view(self, request: HttpRequest, *view: object) -> HttpResponse | None:
        asks_for = request.META.get("HTTP_ACCESS_CONTROL_REQUEST_METHOD")
        is_preflight = request.method == "OPTIONS" and asks_for is not None
        if is_admin(request) or not (is_preflight or _is_foreign(request)):
            return None
        # A form's POST, or one of plain text, comes without a preflight.
        if (asks_for if is_preflight else request.method) not in ("GET", "HEAD", "OPTIONS"):
            refusal = Refusal("Other origins may only read.", code="forbidden", status=403)
            return errors.respond(request, refusal)
        allowed = {"Access-Control-Allow-Headers": "*"}
        return HttpResponse(status=204, headers=allowed) if is_preflight else None


def _is_foreign(request: HttpRequest) -> bool:
    if (origin := request.META.get("HTTP_ORIGIN")) is None:
        return False
    here = f"{request.scheme}://{request.META.get('HTTP_HOST')}"
    return origin != here and not f"{settings.FEEDSITE_URL}/".startswith(f"{origin}/")
