"""Sends reads to the primary database, whatever the project's routers say."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import router
from django.db.models import Model

_pinned = ContextVar("changes_primary", default=False)


class Router:
    def db_for_read(self, model: type[Model], **hints: Any) -> str | None:
        return router.db_for_write(model, **hints) if _pinned.get() else None


_router = Router()


@contextmanager
def reading_primary() -> Iterator[None]:
    # Checked each time, since `override_settings` replaces the list.
    if router.routers and _router not in router.routers:
        router.routers = [_router, *router.routers]
    token = _pinned.set(True)
    try:
        yield
    finally:
        _pinned.reset(token)
