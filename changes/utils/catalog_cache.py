"""Keeps answers about the database's catalog for as long as that stays the same."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from django.apps import apps

from changes.backends import backend

P = ParamSpec("P")
T = TypeVar("T")

_thread = threading.local()
# By `Catalog.version`, of which only the latest is kept.
_answers: dict[Hashable, dict[Any, Any]] = {}


@contextmanager
def in_use() -> Iterator[None]:
    """Inside this, a `cached` function may answer as of the block's start."""
    global _answers
    tables = [it._meta.db_table for it in apps.get_models(include_auto_created=True)]
    version = backend.catalog.version(tables)
    _answers = {version: (answers := _answers.get(version, {}))}
    _thread.answers = answers
    try:
        yield
    finally:
        _thread.answers = None


def discard() -> None:
    """Call this before changing the catalog. The rest of the block then reads it afresh."""
    _thread.answers = None
    _answers.clear()


def cached(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if (answers := getattr(_thread, "answers", None)) is None:
            return function(*args, **kwargs)
        if (key := (function, args, *kwargs.items())) not in answers:
            answers[key] = function(*args, **kwargs)
        answer: T = answers[key]
        return answer

    return wrapper
