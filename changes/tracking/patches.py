"""Wraps Django's save and delete methods, where no signal does what tracking needs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connection, router, transaction
from django.db.models import Model
from django.db.models.deletion import Collector

from changes import guard
from changes.tracking.captures import sources_of


class Saves(threading.local):
    def __init__(self) -> None:
        # Innermost last: each instance that is being saved, and the transaction begun for it.
        self.open: list[tuple[Model, ExitStack]] = []


_saves = Saves()


def hold_saves_open(model: Any) -> None:
    """Left alone, Django commits the row before post_save, too early for that to undo it."""
    save_base = model.save_base
    if hasattr(save_base, "holds_open"):
        return

    @wraps(save_base)
    def save(self: Model, *args: Any, **kwargs: Any) -> None:
        using = kwargs.get("using") or router.db_for_write(type(self), instance=self)
        depth = len(_saves.open)
        with ExitStack() as stack:
            # A source with related rows is not described before the commit.
            can_fail = not all(source.related for source in sources_of(type(self)))
            if using == DEFAULT_DB_ALIAS and can_fail and not connection.in_atomic_block:
                stack.enter_context(transaction.atomic())
            _saves.open.append((self, stack))
            try:
                save_base(self, *args, **kwargs)
            finally:
                del _saves.open[depth:]

    vars(save)["holds_open"] = True
    model.save_base = save


def is_being_saved(instance: Model) -> bool:
    return bool(_saves.open) and _saves.open[-1][0] is instance


@contextmanager
def finishing_save() -> Iterator[None]:
    """An error inside undoes the save. After it, later receivers run as they would untracked."""
    _, stack = _saves.open.pop()
    with stack, transaction.mark_for_rollback_on_error():
        connection.validate_no_broken_transaction()
        yield


def track_saves(model: Any) -> None:
    """Inside untracked(), a save's own SQL is still tracked. Its receivers' SQL stays hidden."""
    if not hasattr(model._save_table, "is_tracked"):
        model._save_table = _tracked(model._save_table, lambda instance: True)


def track_deletions() -> None:
    """A deletion ends untracked() for all that it takes along, much of which sends no signal."""

    def has_receivers(collector: Collector) -> bool:
        # A migration's models have no receivers, so untracked() hides their deletions.
        models = [*collector.data, *(rows.model for rows in collector.fast_deletes)]
        return any(model._meta.apps is apps for model in models)

    if not hasattr(Collector.delete, "is_tracked"):
        Collector.delete = _tracked(Collector.delete, has_receivers)  # type: ignore[method-assign]


def _tracked(method: Any, applies: Any) -> Any:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (guard.is_untracked() and applies(self)):
            return method(self, *args, **kwargs)
        with guard.tracked():
            return method(self, *args, **kwargs)

    vars(call)["is_tracked"] = True
    return call
