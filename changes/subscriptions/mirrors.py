"""Runs the client's mirror on pages that come straight from the log.

The destination holds the real cursor. The cursor in the subscription's row only gives the lag.
"""

import asyncio
import threading
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from changes import client
from changes.backends import backend
from changes.client import exact_json
from changes.client.connections import Lane
from changes.client.records import Key
from changes.errors import Refusal, RetryLater
from changes.pipeline.environment import project_defaults
from changes.recovery import identity, journal
from changes.subscriptions import actions
from changes.subscriptions.declarations import declared
from changes.subscriptions.failures import Failure
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import BaseSubscription
from changes.subscriptions.reader import Reader, Resync
from changes.subscriptions.workers import BACKLOG_SECONDS, Call, Worker


class LogPages:
    def __init__(self, row: BaseSubscription) -> None:
        self.reader, self.limit = Reader.of(row), row.batch_size
        self.name = f"feed:{row.feed}?{row.scope_query}".removesuffix("?")

    @cached_property
    def origin(self) -> str:
        """Names the database in `source`, so a test run or a new site cannot replace the copy."""
        with backend.connections.borrowing(Lane.USUAL):
            return " of tests" if identity.is_test_run() else f" of database {journal.origin()}"

    @property
    def source(self) -> str:
        return self.name + self.origin

    def read(self, cursor: str) -> client.Page:
        try:
            # The connection goes back before the destination is called, which may take long.
            with backend.connections.borrowing(Lane.USUAL):
                page = self.reader.read(cursor, self.limit)
                items = self.reader.view.items(page.events)
        except Refusal as refusal:
            if refusal.status_code == 410:
                raise client.Expired(refusal.message) from None
            raise
        return client.Page(exact_json.loads(items), self.reader.after(page), page.has_more)


class MirrorWorker(Worker):
    def __init__(self, lease: Lease, call: Call) -> None:
        super().__init__(lease, call)
        self.declaration = it = declared[self.row.pk]
        if it.lock.locked() and it.destination is not it.target:
            # Use a new destination: a call that has lost its lease is hanging with the old one.
            fresh = replace(it, destination=client.destination_of(it.target), lock=threading.Lock())
            self.declaration = declared[it.name] = fresh
        assert self.declaration.destination is not None
        self.destination = self.declaration.destination
        self.pages = LogPages(self.row)
        self.mirror = client.Mirror(self.pages, self.destination)

    async def step(self) -> None:
        if not await self.call(self._step) and self.has_more:
            await asyncio.sleep(BACKLOG_SECONDS)

    async def skip(self, operator: str) -> list[str]:
        """Store the next page without the records that the destination refuses."""
        try:
            await self.step()
        except Failure as failure:
            if not isinstance(refused := failure.__cause__, client.Refused):
                raise
            return await self._skip(dict.fromkeys(refused.reasons), operator, failure)
        return []

    async def _skip(self, keys: dict[Key, None], operator: str, failure: Failure) -> list[str]:
        # Loop, since a page is stored whole, and a destination may name only its first refusal.
        while True:
            try:
                await self.call(self._step, keys.keys())
                break
            except Failure as further:
                refused = further.__cause__
                if not isinstance(refused, client.Refused) or refused.reasons.keys() <= keys.keys():
                    raise
                keys |= dict.fromkeys(refused.reasons)
        skipped = [" ".join(key) for key in keys]
        values = self.record_of_skip(skipped, operator, failure)
        await self.call(lambda: self.lease.write(**values))
        return skipped

    async def close(self) -> None:
        await self.call(self._close)

    def _close(self) -> None:
        with self.declaration.lock:
            self.destination.close()

    def _rebuild(self, order: Resync) -> None:
        """Begin a rebuild. Only an operator's `restart` may replace another database's copy."""
        stored = None if order.message == actions.RESTARTED else self.destination.load()
        if stored and not stored.source.endswith(self.pages.origin):
            # `Mirror.load` raises an error that names the other source.
            self.mirror.load()
        self.mirror.rebuild()

    def _step(self, skip: Collection[Key] = ()) -> bool:
        """Run one step of the mirror. Returns whether the cursor moved."""
        it, borrowing = self.row, backend.connections.borrowing
        try:
            # A project's own destination may use the database.
            with self.declaration.lock, project_defaults(), borrowing(Lane.FUNCTION):
                if it.pending_resync:
                    self._rebuild(Resync.loads(it.pending_resync))
                    with borrowing(Lane.USUAL):
                        self.lease.write(pending_resync="")
                progress = self.mirror.step(skip)
        except (RetryLater, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise Failure.of(error) from error
        self.has_more = progress.has_more
        self.has_delivered |= bool(progress.events)
        cursor = progress.cursor or it.cursor
        has_moved: bool = cursor != it.cursor
        if has_moved or it.failures or progress.rebuild_reason:
            anew = {"started_at": self.lease.now} if progress.rebuild_reason else {}
            self.lease.succeed(cursor, **anew)
        return has_moved
