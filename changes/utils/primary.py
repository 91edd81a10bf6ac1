"""Sends reads to the primary database, whatever the project's routers say."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import router
from django.db.models import Model

_pinned = ContextVar("changes_primary", default=False)
_hint = ContextVar[Model | None]("changes_hint", default=None)


class Router:
    def db_for_read(self, model: type[Model], **hints: Any) -> str | None:
        if not _pinned.get():
            return None
        _hint.set(hints.get("instance"))
        return router.db_for_write(model, **hints)


_router = Router()


@contextmanager
def reading_primary() -> Iterator[None]:
    # Checked each time, since `override_settings` replaces the list.
    if _router not in router.routers:
        router.routers = [_router, *router.routers]
    token = _pinned.set(True)
    try:
        yield
    finally:
        _pinned.reset(token)
        _hint.set(None)


def take_hint() -> Model | None:
    """The instance whose relation or field the query that is now being sent follows, if any."""
    instance = _hint.get()
    _hint.set(None)
    return instance
