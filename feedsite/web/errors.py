"""Every error has a code, a message and the request's id: as JSON, or for people as a page."""

import logging
import re
import sys
from http import HTTPStatus
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import is_valid_path
from rest_framework import exceptions

from changes.errors import Refusal, RetryLater
from changes.utils.json import to_json
from feedsite.ops.database.outages import is_outage
from feedsite.web import pages
from feedsite.web.browser import is_admin
from notes.api.inputs import explain

logger = logging.getLogger(__name__)

REQUEST_ID = "feedsite.request_id"
# The first segments of the paths that answer in JSON, whatever the Accept header says.
API_ROOTS = {
    *("account", "changes", "notes", "register", "reports", "v1", ".well-known"),
    *("healthz", "metrics", "openapi.json"),
}
# A trust domain has a dot or a scheme, and an id has neither.
BINDING_BY_NAME = re.compile(r"/v1/bindings/([^.:]*[.:].*)/bundle/?")


def respond(request: HttpRequest, error: BaseException) -> HttpResponse:
    request_id = request.META[REQUEST_ID]
    refusal = _as_refusal(error, request)
    body = {"code": refusal.code, "message": refusal.message, "request_id": request_id}
    if _wants_page(request):
        about: dict[str, Any] = {
            "title": HTTPStatus(refusal.status_code).phrase,
            "is_admin": is_admin(request),
        }
        response = pages.render("error.html", refusal.status_code, **body, **about)
    else:
        text = to_json(body | refusal.extra)
        response = HttpResponse(text, "application/json", refusal.status_code)
    response["Cache-Control"] = "no-store"
    if isinstance(refusal, RetryLater):
        response["Retry-After"] = refusal.wait
    if refusal.status_code == 401:
        response["WWW-Authenticate"] = "Bearer"
    return response


def handle(error: Exception, context: dict[str, Any]) -> HttpResponse:
    """DRF's exception handler."""
    return respond(context["request"], error)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    return respond(request, Refusal(f"The request is malformed: {exception}", code="bad_request"))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return respond(request, Http404())


def forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    message = "You lack the permission for this, or nobody has it: records change only by buttons."
    return respond(request, Refusal(message, code="forbidden", status=403))


def forged(request: HttpRequest, reason: str = "") -> HttpResponse:
    message = f"Nothing was done. Open the form again, and send it from there. {reason}"
    return respond(request, Refusal(message, code="forbidden", status=403))


def server_error(request: HttpRequest) -> HttpResponse:
    return respond(request, sys.exception() or RuntimeError())


def _wants_page(request: HttpRequest) -> bool:
    if is_admin(request) or request.path_info.startswith("/threads/"):
        return True
    root = request.path_info.lstrip("/").partition("/")[0]
    return root not in API_ROOTS and "text/html" in request.META.get("HTTP_ACCEPT", "")


def _why_not_found(request: HttpRequest) -> str:
    path = request.path_info
    if is_admin(request):
        return "There is no such page or record."
    if named := BINDING_BY_NAME.fullmatch(path):
        return (
            f"This path needs the binding's id, which starts with bnd_, not {named[1][:80]!r}."
            " The assertion from /v1/resolve has it as binding_id."
        )
    if path.endswith("/") and is_valid_path(path.rstrip("/")):
        return "There is nothing at this path. Leave out the final slash."
    return "There is nothing at this path."


def _as_refusal(error: BaseException, request: HttpRequest) -> Refusal:
    request_id = request.META[REQUEST_ID]
    match error:
        case Refusal():
            return error
        case SuspiciousOperation():
            return Refusal(f"The request is malformed: {error}", code="bad_request")
        case Http404():
            return Refusal(_why_not_found(request), code="not_found", status=404)
        case exceptions.ValidationError():
            return Refusal(explain(error), code="invalid_field", status=422)
        case exceptions.UnsupportedMediaType():
            message = f"{error.detail} Send Content-Type: application/json."
            return Refusal(message, code="unsupported_media_type", status=415)
        case exceptions.MethodNotAllowed():
            return Refusal(str(error.detail), code="method_not_allowed", status=405)
        case exceptions.APIException():
            return Refusal(str(error.detail), code=error.default_code, status=error.status_code)
        case _ if is_outage(error):
            logger.error("%s the database is unavailable: %r", request_id, str(error))
            message = "The database is unavailable. Try again shortly."
            return RetryLater(message, code="unavailable", status=503, seconds=2)
    logger.error("%s failed", request_id, exc_info=error)
    message = "The server failed. Its operator can find the cause by request_id."
    return Refusal(message, code="internal_error", status=500)
