"""The scopes that a reader asks for, and those that a feed's `scope_for` confines them to."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError
from django.http import Http404
from rest_framework.exceptions import APIException
from rest_framework.request import Request
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.feeds import MOST_SCOPES, Feed

logger = logging.getLogger(__name__)

# Errors to re-raise: DRF answers the first three, and a database outage is no reason to deny.
PASSED_ON = (APIException, PermissionDenied, Http404, InterfaceError, OperationalError)
FAILED = "The feed %s refuses a reader, since its scope_for %s"


class Scopes(NamedTuple):
    """Values of one scope."""

    name: str
    # Sorted.
    keys: tuple[str, ...]
    # Whether `scope_for` gave a list, which may be another at the next request.
    may_change: bool = False

    @classmethod
    def of(cls, feed: Feed, name: str, values: Iterable[object], **options: bool) -> "Scopes":
        return cls(name, tuple(sorted({feed.scope_key(name, it) for it in values})), **options)

    @property
    def key(self) -> str:
        """The only key, or a digest of them all."""
        if len(self.keys) == 1:
            return self.keys[0]
        return hashlib.blake2b(" ".join(self.keys).encode(), digest_size=16).hexdigest()

    def check_allows(self, asked: "Scopes") -> None:
        if not (asked.name == self.name and {*asked.keys} <= {*self.keys}):
            message = f"You may read only your own {self.name}. Leave the scope out."
            raise Refusal(message, code="forbidden", status=403)


def allowed(feed: Feed, view: APIView, request: Request) -> Scopes | None:
    """None if the reader may choose. A failure denies access."""
    if not feed.scope_for:
        return None
    try:
        if (answer := feed.scope_for(request)) is None:
            return None
        try:
            name, value = feed.only_scope(answer)
        except Refusal as refusal:
            logger.error(FAILED, feed.name, f"gave a wrong answer. {refusal}")
        else:
            if isinstance(value, list):
                return Scopes.of(feed, name, value, may_change=True)
            if value is not None:
                return Scopes.of(feed, name, [value])
    except PASSED_ON:
        raise
    except Exception:
        logger.exception(FAILED, feed.name, "raised")
    view.permission_denied(request, "You have no scope in this feed.")


def repeated(feed: Feed, request: Request) -> list[tuple[str, str]]:
    """The name and value of each scope parameter that is given more than once."""
    given = {it: dict.fromkeys(request.query_params.getlist(it)) for it in feed.scopes}
    found = [(name, it) for name, values in given.items() if len(values) > 1 for it in values]
    if len(found) > MOST_SCOPES:
        raise Refusal(f"Choose at most {MOST_SCOPES} values of a scope.", code="invalid_parameter")
    return found


@contextmanager
def asking_only(request: Request, name: str, value: str) -> Iterator[None]:
    """Show a request as if it had only this value of a repeated parameter."""
    inner, meta = request._request, request.META
    whole, text = inner.GET, meta.get("QUERY_STRING", "")
    one = whole.copy()
    one[name] = value
    inner.GET, meta["QUERY_STRING"] = one, one.urlencode()  # type: ignore[assignment]
    try:
        yield
    finally:
        inner.GET, meta["QUERY_STRING"] = whole, text
