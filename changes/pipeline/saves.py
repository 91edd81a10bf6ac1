"""Keeps an `in_transaction` model's save uncommitted until post_save has described it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, router, transaction
from django.db.models import Model

from changes.capture.tables import sources_of


class Saves(threading.local):
    def __init__(self) -> None:
        # Innermost last: each instance that is being saved, and the transaction begun for it.
        self.open: list[tuple[Model, ExitStack]] = []


_saves = Saves()


def hold_saves_open(model: Any) -> None:
    """Wrap the model's saves in a transaction. Left alone, Django commits before post_save."""
    save_base = model.save_base
    if hasattr(save_base, "holds_open"):
        return

    @wraps(save_base)
    def save(self: Model, *args: Any, **kwargs: Any) -> None:
        using = kwargs.get("using") or router.db_for_write(type(self), instance=self)
        depth = len(_saves.open)
        with ExitStack() as stack:
            # A source with related rows is not described before the commit.
            can_fail = any(it.in_transaction and not it.related for it in sources_of(type(self)))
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
    """End the save's transaction after the block, before later receivers. An error undoes it."""
    _, stack = _saves.open.pop()
    with stack, transaction.mark_for_rollback_on_error():
        connection.validate_no_broken_transaction()
        yield
