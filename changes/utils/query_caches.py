"""Keeps the engine's reads out of the caches of django-cacheops, -cachalot and -parler.

Those answer in place of a query, and miss writes by triggers and by other programs.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS

Q = TypeVar("Q")

_is_bypassed = ContextVar("changes_bypassed", default=False)


class UnlessBypassed:
    """Stands in for a setting that is true, in a library that has no switch for one thread."""

    def __bool__(self) -> bool:
        return not _is_bypassed.get()


@contextmanager
def bypassed() -> Iterator[None]:
    """For this thread."""
    with ExitStack() as stack:
        stack.callback(_is_bypassed.reset, _is_bypassed.set(True))
        parler = sys.modules.get("parler.appsettings")
        if parler and parler.PARLER_ENABLE_CACHING is True:
            vars(parler)["PARLER_ENABLE_CACHING"] = UnlessBypassed()
        if cacheops := sys.modules.get("cacheops.transaction"):
            # It has no switch, but uses no cache in a transaction that has written.
            state = cacheops.transaction_states[DEFAULT_DB_ALIAS]
            state.begin()
            state.mark_dirty()
            stack.callback(state.commit)
        if cachalot := sys.modules.get("cachalot.api"):
            switch = cachalot.cachalot_disabled()
            switch.__enter__()
            # It would stay off after an exception, so it is not told of one.
            stack.callback(switch.__exit__, None, None, None)
        yield


def uncached(rows: Q) -> Q:
    """A queryset that django-cacheops leaves alone."""
    nocache: Any = getattr(rows, "nocache", None)
    return nocache() if nocache else rows


def exempt(*app_labels: str) -> None:
    """Make django-cachalot leave these apps' tables alone. Call it from an AppConfig's `ready`."""
    if cachalot := sys.modules.get("cachalot.settings"):
        option = "CACHALOT_UNCACHABLE_APPS"
        setattr(settings, option, (*getattr(settings, option, ()), *app_labels))
        cachalot.cachalot_settings.load()
