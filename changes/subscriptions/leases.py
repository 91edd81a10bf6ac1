"""Leases: one worker at a time holds a subscription, and only that worker can move the cursor."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Self

import orjson
from django.db import connection, transaction
from django.db.models import Q, QuerySet

from changes import claims
from changes.backends import backend
from changes.client.connections import Lane
from changes.log import cursors
from changes.pipeline.environment import project_defaults
from changes.recovery import identity
from changes.subscriptions import actions
from changes.subscriptions.failures import Failure, without_quote
from changes.subscriptions.models import STALLED, BaseSubscription
from changes.utils import sql
from changes.utils.times import DAY, SECOND

logger = logging.getLogger(__name__)

LEASE = 5 * SECOND
RENEW_SECONDS, STALL_SECONDS = 1.0, 60.0
# Between two tries to take a lease that another worker holds.
RETRY_SECONDS = 0.05
LONGEST_BACKOFF, LONGEST_RETRY_AFTER = 600 * SECOND, DAY
PAUSE_AFTER = 3 * DAY
SUCCESS = {"pending_resync": "", "failures": 0, "retry_at": 0, "failing_at": None}

Table = type[BaseSubscription]

_holder = ContextVar[str | None]("holder", default=None)


def allowed(table: Table, accepted: list[str] | None = None) -> QuerySet[Any]:
    """The subscriptions that this code may run in this database."""
    rows: QuerySet[Any] = table.objects.filter(table.runnable())
    return rows.filter(identity__in=accepted or identity.accepted())


def is_waiting(now: int) -> Q:
    return Q(retry_at__gt=now, held_at__lt=now + LEASE)


def backoff(failures: int) -> int:
    """How long to wait after a failure that follows this many."""
    return round(min(2 ** min(failures, 10) * SECOND, LONGEST_BACKOFF) * random.uniform(0.8, 1))


class Lease:
    """A worker's claim. It ends when a write finds the row paused, removed, moved or taken over."""

    def __init__(self, row: BaseSubscription, even_if_paused: bool) -> None:
        self.row: Any = row
        self.is_held, self.even_if_paused = True, even_if_paused
        self.has_call_failed = False
        # The database's clock at the last write.
        self.now = row.held_at
        # `erasures` at the last write. `row.erasures` is from when the worker's page was read.
        self.erasures = row.erasures
        self.written_at = self.renewed_at = time.monotonic()

    @classmethod
    def take(
        cls, table: Table, id: str, *, at_once: bool = False, even_if_paused: bool = False
    ) -> Self | None:
        """Take the lease if it is free. With `at_once`, do so even if no retry is due yet."""
        free = allowed(table).filter(pk=id)
        if not at_once:
            free = free.exclude(is_waiting(sql.clock()))
        if not even_if_paused:
            free = free.filter(paused="")
        if not (holder := claims.take(free, LEASE)):
            return None
        _end_transactions(table, id)
        row = table.objects.filter(pk=id, holder=holder).first()
        return cls(row, even_if_paused) if row else None

    @contextmanager
    def running_project_code(self) -> Iterator[None]:
        """Surrounds a call of a function or a destination, either of which may use the database."""
        # A call that lost its connection may have left its transaction open on the server.
        if self.has_call_failed and self.write():
            _end_transactions(type(self.row), self.row.pk)
        self.has_call_failed, token = True, _holder.set(self.row.holder)
        try:
            with project_defaults(), backend.connections.borrowing(Lane.FUNCTION):
                yield
            self.has_call_failed = False
        finally:
            _holder.reset(token)

    def _own_row(self) -> QuerySet[Any]:
        rows: QuerySet[Any] = type(self.row).objects
        return rows.filter(pk=self.row.pk, holder=self.row.holder)

    def release(self) -> None:
        self._own_row().update(holder="")

    @property
    def needs_renewal(self) -> bool:
        return time.monotonic() - max(self.written_at, self.renewed_at) > RENEW_SECONDS

    @transaction.atomic
    def renew(self) -> bool:
        """Renew the lease from another thread while the worker is busy. False if it is lost."""
        backend.transactions.limit_idleness()
        self.renewed_at, now = time.monotonic(), sql.clock()
        # Do not wait for the row: the worker may have locked it, and others need this thread.
        if not self._own_row().select_for_update(skip_locked=True).values_list("pk"):
            return self._own_row().exists()
        if self.renewed_at - self.written_at > STALL_SECONDS:
            self._note_stall(now)
        return bool(self._own_row().update(held_at=now))

    def _note_stall(self, now: int) -> None:
        self._own_row().filter(failures=0).update(failures=1, failing_since=now, last_error="")
        error = {"last_error": STALLED, "last_error_at": now, "retry_at": 0, "failing_at": None}
        if self._own_row().exclude(last_error=STALLED).update(**error):
            logger.warning("The %s %s is stalled. %s", self.row.kind, self.row, STALLED)

    def succeed(self, cursor: str, **values: Any) -> bool:
        """Move the cursor, and end any run of failures."""
        position = cursors.decode(cursor)[0].position
        return self.write(**{"cursor": cursor, "position": position, **SUCCESS, **values})

    @transaction.atomic
    def fail(self, failure: Failure) -> None:
        """Store the error and when to try again, and end the lease."""
        backend.transactions.limit_idleness()
        it, self.now = self.row, failure.at or sql.clock()
        erasures = self._own_row().select_for_update().values_list("erasures", flat=True).first()
        error = str(failure) if erasures == it.erasures else without_quote(str(failure))
        since = it.failing_since if it.failures else self.now
        delay = max(backoff(it.failures), min(failure.retry_after * SECOND, LONGEST_RETRY_AFTER))
        self.write(
            failures=it.failures + 1,
            failing_since=since,
            retry_at=self.now + round(delay),
            last_error=error,
            last_error_at=self.now,
            **{"failing_at": None, **failure.values},
        )
        if not self.is_held:
            return
        self.is_held = False
        if it.failures == 1:
            trace = failure.__cause__
            logger.warning("The %s %s is failing: %s", it.kind, it, error, exc_info=trace)
        # Also count failures, so that a clock that leaps ahead cannot cause an early pause.
        has_given_up = self.now - since > PAUSE_AFTER and it.failures > 3
        if reason := "It has failed for three days." if has_given_up else failure.pause:
            actions.pause(it, reason)
            logger.error("The %s %s is paused. %s", it.kind, it, reason)

    def write(self, **values: Any) -> bool:
        """Update the row. Returns False, and writes nothing, if the lease was lost.

        This is one statement, since it may run for each event. It also reads back the fields that
        an operator may have changed.
        """
        it = self.row
        params = [orjson.dumps(v).decode() if isinstance(v, list) else v for v in values.values()]
        columns = [it._meta.get_field(name).column for name in values]
        rows = sql.run(
            f"UPDATE {it._meta.db_table} SET {''.join(f'{name} = %s, ' for name in columns)}"
            f" held_at = {backend.dialect.CLOCK}"
            " WHERE id = %s AND holder = %s AND cursor = %s"
            f" RETURNING held_at, erasures, {', '.join(it.reloaded)}",
            [*params, it.pk, it.holder, it.cursor],
        )
        if rows:
            vars(it).update(values)
            self.written_at, (self.now, self.erasures, *stored) = time.monotonic(), rows[0]
            for name, value in zip(it.reloaded, stored, strict=True):
                is_json = isinstance(getattr(it, name), list)
                setattr(it, name, orjson.loads(value) if is_json else value)
        self.is_held = bool(rows) and (self.even_if_paused or not it.paused)
        return bool(rows)


def _end_transactions(table: Table, id: str) -> None:
    if table.has_transactions:
        backend.transactions.end_late_locking(id)


def late_locking(name: str) -> AbstractContextManager[Any]:
    """A transaction that locks no row for longer than its worker holds the lease.

    A repair has no lease, so it goes on when a worker takes one.
    """
    if connection.in_atomic_block:
        return transaction.atomic()
    return backend.transactions.late_locking(name, _holder.get())


async def wait_for(take: Callable[[], Awaitable[Lease | None]]) -> Lease | None:
    """Call `take` until it gives a lease, or until a killed worker's lease must have expired."""
    deadline = time.monotonic() + LEASE / SECOND + 1
    while not (lease := await take()) and time.monotonic() <= deadline:
        await asyncio.sleep(RETRY_SECONDS)
    return lease
