"""Background threads share one pool of the engine's own, whatever pool the project has."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from changes.client.connections import CLIENT_DEFAULTS, Lane, Pool
from changes.conf import conf

if TYPE_CHECKING:
    from django.db.backends.postgresql.base import DatabaseWrapper
else:
    DatabaseWrapper = object

# What `atomic` has noted, and `connect` resets.
ATOMIC_STATE = (
    *("autocommit", "in_atomic_block", "savepoint_ids", "atomic_blocks"),
    *("needs_rollback", "run_on_commit"),
)

pool = Pool(lambda: conf.MAX_CONNECTIONS)
# By thread id, the wrappers that use the pool.
_members: dict[int, "Pooled"] = {}


class Pooled(DatabaseWrapper):
    """Mixed into the project's own wrapper class."""

    lane = Lane.USUAL
    is_releasing = False
    # Set while a transaction has yet to run its first query, and so has no connection.
    on_begin: Callable[[], object] | None = None

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        usual = super().get_new_connection
        # A describing thread's copy of this wrapper may have closed the last one.
        pool.give_back(self)
        try:
            return pool.take(
                self, lambda own: usual(CLIENT_DEFAULTS | conn_params | own), self.lane
            )
        except TimeoutError as error:
            raise self.Database.OperationalError(f"{error} See CHANGES_MAX_CONNECTIONS.") from None

    def _close(self) -> None:
        try:
            if not self.is_releasing:
                super()._close()  # type: ignore[misc]
        finally:
            pool.give_back(self)

    def release(self) -> None:
        if self.connection is not None and not self.in_atomic_block:
            # After an error, the server may be a primary that has been replaced.
            self.is_releasing = self.autocommit and not self.errors_occurred
            try:
                self.close()
            finally:
                self.is_releasing = False

    def get_autocommit(self) -> bool:
        return self.autocommit if self.on_begin else super().get_autocommit()

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        if self.on_begin:
            self.autocommit = autocommit
        else:
            super().set_autocommit(autocommit, *args, **kwargs)

    def connect(self) -> None:
        if not (on_begin := self.on_begin):
            return super().connect()
        state, self.on_begin = {name: getattr(self, name) for name in ATOMIC_STATE}, None
        try:
            super().connect()
            self.set_autocommit(False)
            on_begin()
        except BaseException:
            # A function that catches the error and goes on must still be in its transaction.
            self.on_begin = on_begin
            self.close()
            raise
        finally:
            vars(self).update(state)


@cache
def _pooled_class(usual: type) -> type:
    return type(usual.__name__, (Pooled, usual), {})


@contextmanager
def pooled() -> Iterator[None]:
    database: Any = connections[DEFAULT_DB_ALIAS]
    usual: type = type(database)
    settings = database.settings_dict
    database.close()
    options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
    database.__class__, database.settings_dict = (
        _pooled_class(usual),
        settings | {"OPTIONS": options},
    )
    _members[threading.get_ident()] = database
    try:
        yield
    finally:
        try:
            database.release()
            database.close()
        finally:
            database.__class__, database.settings_dict = usual, settings
            del _members[threading.get_ident()]
            if not _members:
                pool.close_idle()


@contextmanager
def borrowing(lane: Lane) -> Iterator[None]:
    if not (database := _members.get(threading.get_ident())):
        yield
        return
    database.release()
    outer, database.lane = database.lane, lane
    try:
        yield
    finally:
        database.lane = outer
        database.release()


def release() -> None:
    if database := _members.get(threading.get_ident()):
        database.release()


def revoke(thread: threading.Thread) -> None:
    pool.revoke(_members.get(thread.ident or 0))


@contextmanager
def atomic_from_first_query(on_begin: Callable[[], object]) -> Iterator[None]:
    """Like `atomic`, with `on_begin` as its first query. Until then it takes none of the pool."""
    if not (database := _members.get(threading.get_ident())):
        with transaction.atomic():
            on_begin()
            yield
        return
    database.release()
    database.autocommit, database.closed_in_transaction, database.on_begin = True, False, on_begin
    try:
        with transaction.atomic():
            # The project's own callbacks come next, and may take long.
            transaction.on_commit(database.release)
            yield
    finally:
        database.on_begin = None
