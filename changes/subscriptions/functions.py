"""Calls a project's function, and moves the cursor in the same transaction."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial
from typing import Any

from django.db import connections, transaction

from changes.backends import backend
from changes.client import exact_json
from changes.client.connections import Lane
from changes.log import contexts
from changes.subscriptions.declarations import NOT_PLAIN, declared
from changes.subscriptions.failures import Failure
from changes.subscriptions.leases import Lease, late_locking
from changes.subscriptions.reader import Resync
from changes.subscriptions.workers import Batch, Worker, unreadable

logger = logging.getLogger(__name__)


class FunctionWorker(Worker):
    # How many more events to deliver one at a time, to find the one that fails.
    singly = 0

    @property
    def page_size(self) -> int:
        return 1 if self.singly or self.row.failing_at is not None else super().page_size

    async def deliver(self, batch: Batch) -> None:
        events = () if isinstance(batch.content, Resync) else batch.content.events
        self.singly = max(0, self.singly - 1)
        try:
            await self.call(self._deliver, batch)
        except Failure as failure:
            if len(events) <= 1:
                failure.values["failing_at"] = events[0][0] if events else None
                raise
            self.singly, self.has_more = len(events), True
            # Each event may succeed alone, and nothing else would then show this error.
            self.first_failure = self.first_failure or failure
            line = "The function %s failed on a batch, and gets its events one at a time: %s"
            logger.warning(line, self.row, failure, exc_info=failure.__cause__)

    def _deliver(self, batch: Batch) -> None:
        call = partial(declared[self.row.pk].target, self._events(batch))
        run_in_transaction(self.lease, call, partial(self.lease.succeed, batch.cursor))

    def _events(self, batch: Batch) -> list[dict[str, Any]]:
        if isinstance(it := batch.content, Resync):
            return [it.as_event()]
        try:
            events = list(exact_json.loads(self.reader.view.items(it.events)))
        except Exception as error:
            raise unreadable(error) from error
        known = contexts.of_positions(self.row.feed, [position for position, _ in it.events])
        for (position, _), event in zip(it.events, events, strict=True):
            event["context"] = known.get(position) or {}
        return events


def run_in_transaction(
    lease: Lease, call: Callable[[], object], finish: Callable[[], bool]
) -> None:
    """Commit what a project's `call` writes if `finish` returns True. Raises a Failure."""
    row, before, commits = lease.row, dict(vars(lease.row)), list[bool]()
    try:
        with lease.running_project_code(), late_locking(row.pk):
            transaction.on_commit(lambda: commits.append(True))
            # A decorator can hide an async or generator function from the check at start-up.
            if isinstance(call(), Awaitable | Generator | AsyncGenerator):
                raise TypeError(NOT_PLAIN)
            # Other workers wait for the cursor's row until the commit.
            with backend.connections.borrowing(Lane.USUAL):
                backend.transactions.expect_commit()
            if not finish():
                logger.warning("%s lost its lease, so its writes are rolled back.", row)
                transaction.set_rollback(True)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        close_broken_connections()
        if commits:
            logger.exception("An on_commit callback of the %s %s failed.", row.kind, row)
            return
        # Restore the row's fields: the commit itself may have failed, after the cursor moved.
        vars(row).update(before)
        raise Failure.of(error) from error


def close_broken_connections() -> None:
    """Close unusable connections to any database, as Django does after each request."""
    for it in connections.all(initialized_only=True):
        if it.connection and it.errors_occurred and not it.in_atomic_block and not it.is_usable():
            it.close()
