"""Renders a page for people. None needs a session or a login."""

from typing import Any

from django.conf import settings
from django.http import HttpResponse
from django.template.loader import render_to_string

_OURS = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:;"
    " base-uri 'none'; frame-ancestors 'none'; form-action 'self'"
)
POLICY = f"{_OURS}; style-src 'self'"
# Swagger UI and the admin's charts set styles inline.
ADMIN_POLICY = f"{_OURS}; style-src 'self' 'unsafe-inline'"


def render(template: str, status: int = 200, policy: str = POLICY, **context: Any) -> HttpResponse:
    here = {"node": settings.FEEDSITE_URL, "root": settings.FORCE_SCRIPT_NAME or ""}
    headers = {"Content-Security-Policy": policy}
    return HttpResponse(render_to_string(template, here | context), status=status, headers=headers)
