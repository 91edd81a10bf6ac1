"""Asks a feed's `scope_for` which scope a reader is confined to."""

import logging

from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError
from django.http import Http404
from rest_framework.exceptions import APIException
from rest_framework.request import Request
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.feeds import Feed

logger = logging.getLogger(__name__)

# Errors to re-raise: DRF answers the first three, and a database outage is no reason to deny.
PASSED_ON = (APIException, PermissionDenied, Http404, InterfaceError, OperationalError)
FAILED = "The feed %s refuses a reader, since its scope_for %s"


def own_scope(feed: Feed, view: APIView, request: Request) -> tuple[str, str] | None:
    """The reader's scope name and key, or None if they may choose. A failure denies access."""
    if not feed.scope_for:
        return None
    try:
        answer = feed.scope_for(request)
    except PASSED_ON:
        raise
    except Exception:
        logger.exception(FAILED, feed.name, "raised")
    else:
        if answer is None:
            return None
        try:
            name, value = feed.only_scope(answer)
            if value is not None:
                return name, feed.scope_key(name, value)
        except Refusal as refusal:
            logger.error(FAILED, feed.name, f"gave a wrong answer. {refusal}")
    view.permission_denied(request, "You have no scope in this feed.")


def not_yours(name: str) -> Refusal:
    return Refusal(
        f"You may read only your own {name}. Leave the scope out.", code="forbidden", status=403
    )
