"""Asks a feed's `scope_for` which scope a reader is confined to."""

import logging
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import InterfaceError, OperationalError
from django.http import Http404
from rest_framework.exceptions import APIException
from rest_framework.request import Request
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.feeds import Feed

logger = logging.getLogger(__name__)

# DRF has an answer for these. And a database that is down is no verdict on the reader.
PASSED_ON = (APIException, PermissionDenied, Http404, InterfaceError, OperationalError)


def own_scope(feed: Feed, view: APIView, request: Request) -> tuple[str, str] | None:
    """A scope's name and key, or None for a reader who may choose. Any doubt is a refusal."""
    if not feed.scope_for:
        return None
    try:
        if (answer := feed.scope_for(request)) is None:
            return None
        name, value = _only_item(feed, answer)
        if value is not None:
            return name, feed.scope_key(name, value)
    except PASSED_ON:
        raise
    except Exception:
        logger.exception("The feed %s refuses a reader, since its scope_for failed.", feed.name)
    view.permission_denied(request, "You have no scope in this feed.")


def not_yours(name: str) -> Refusal:
    return Refusal(
        f"You may read only your own {name}. Leave the scope out.", code="forbidden", status=403
    )


def _only_item(feed: Feed, answer: object) -> tuple[str, object]:
    if not (isinstance(answer, Mapping) and len(answer) == 1):
        raise ImproperlyConfigured("It must return None, or a dict of one scope and its value.")
    [(name, value)] = answer.items()
    if name not in feed.scopes:
        raise ImproperlyConfigured(feed.no_such_scope(name))
    # A user's text is its name, which could be another user's id.
    if not isinstance(value, str | int | UUID | Decimal | date | Enum | None):
        raise ImproperlyConfigured(f"The scope {name!r} needs one plain value, such as a key.")
    return name, value
