"""Calls a project's function, and moves the cursor in the same transaction."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import Any

from django.db import connection, connections, transaction

from changes.backends import backend
from changes.client import exact_json
from changes.client.connections import Lane
from changes.log import contexts
from changes.pipeline.environment import project_defaults
from changes.subscriptions.declarations import NOT_PLAIN, declared
from changes.subscriptions.failures import Failure
from changes.subscriptions.reader import Resync
from changes.subscriptions.workers import Batch, Worker, unreadable

logger = logging.getLogger(__name__)


class FunctionWorker(Worker):
    async def deliver(self, batch: Batch) -> None:
        await self.call(self._deliver, batch)

    def _deliver(self, batch: Batch) -> None:
        events, before, commits = self._events(batch), dict(vars(self.row)), list[bool]()
        is_nested = connection.in_atomic_block
        block = (
            transaction.atomic() if is_nested else backend.transactions.late_locking(self.row.pk)
        )
        try:
            with project_defaults(), backend.connections.borrowing(Lane.FUNCTION), block:
                transaction.on_commit(lambda: commits.append(True))
                result = declared[self.row.pk].target(events)
                # A decorator can hide an async or generator function from the check at start-up.
                if isinstance(result, Awaitable | Generator | AsyncGenerator):
                    raise TypeError(NOT_PLAIN)
                # Other workers wait for the cursor's row until the commit.
                with backend.connections.borrowing(Lane.USUAL):
                    backend.transactions.expect_commit()
                if not self.lease.succeed(batch.cursor):
                    logger.warning("%s lost its lease, so its writes are rolled back.", self.row)
                    transaction.set_rollback(True)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            _close_broken_connections()
            if commits:
                logger.exception("An on_commit callback of the function %s failed.", self.row)
                return
            # Restore the row's fields: the commit itself may have failed, after the cursor moved.
            vars(self.row).update(before)
            raise Failure.of(error) from error

    def _events(self, batch: Batch) -> list[dict[str, Any]]:
        if isinstance(it := batch.content, Resync):
            event = {"id": it.id, "event_type": it.type, "at": it.timestamp, "subject": {}}
            return [event | {"data": exact_json.loads(it.data), "context": {}}]
        try:
            events = list(exact_json.loads(self.reader.view.items(it.events)))
        except Exception as error:
            raise unreadable(error) from error
        known = contexts.of_positions(self.row.feed, [position for position, _ in it.events])
        for (position, _), event in zip(it.events, events, strict=True):
            event["context"] = known.get(position) or {}
        return events


def _close_broken_connections() -> None:
    """Close unusable connections to any database, as Django does after each request."""
    for it in connections.all(initialized_only=True):
        if it.connection and it.errors_occurred and not it.in_atomic_block and not it.is_usable():
            it.close()
