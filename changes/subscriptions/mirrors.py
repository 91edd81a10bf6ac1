"""Runs the client's mirror on pages that come straight from the log.

The destination holds the real cursor. The cursor in the subscription's row only gives the lag.
"""

import asyncio
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from changes import client
from changes.backends import backend
from changes.client import exact_json
from changes.client.connections import Lane
from changes.client.records import Event, Key, Record
from changes.errors import Refusal, RetryLater
from changes.log import reading
from changes.log.status import served
from changes.pipeline import latest
from changes.recovery import identity, journal
from changes.subscriptions import actions, failed_deliveries, leases
from changes.subscriptions.declarations import declared
from changes.subscriptions.failures import Failure
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import BaseSubscription, FailedDelivery
from changes.subscriptions.reader import Reader, Resync
from changes.subscriptions.retries import LeaseLost, RetryingWorker
from changes.subscriptions.workers import BACKLOG_SECONDS, Call
from changes.utils.among import among

logger = logging.getLogger(__name__)


class LogPages:
    def __init__(self, row: BaseSubscription) -> None:
        self.reader, self.limit = Reader.of(row), row.batch_size
        it = declared[row.pk]
        self.types = {source.name for source in it.sources} if it.model else None
        self.name = f"feed:{row.feed}?{row.scope_query}".removesuffix("?")
        self.name += f" for {it.sources[0].label}" if it.model else ""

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
        events = exact_json.loads(items)
        if self.types:
            events = [it for it in events if it.get("record", {}).get("type") in self.types]
        return client.Page(events, self.reader.after(page), page.has_more)

    def present(self, keys: Collection[Key]) -> Iterator[Record]:
        """Each record as the snapshot has it now. A deletion for one that it lacks."""
        feed, scope, left = self.reader.feed, self.reader.query.scope_key, set(keys)
        with backend.connections.borrowing(Lane.USUAL):
            audiences = served(reading.peek(feed).serves_test_events)
            found = [
                it
                for source in {type for type, _ in keys}
                for it in latest.events_of(
                    feed.name, source, {id for type, id in keys if type == source}
                )
                if it.audience in audiences and (not scope or scope in it.scope_keys)
            ]
            items = self.reader.view.items([(it.place, it.payload) for it in found])
        for event in exact_json.loads(items):
            left.discard(key := _key_of(event))
            yield Record(*key, event["data"])
        yield from (Record(*key, is_deleted=True) for key in left)


class MirrorWorker(RetryingWorker):
    retries_at_once = 500

    def __init__(self, lease: Lease, call: Call) -> None:
        super().__init__(lease, call)
        self.declaration = it = declared[self.row.pk]
        if it.lock.locked() and it.destination is not it.target:
            # Use a new destination: a call that has lost its lease is hanging with the old one.
            fresh = replace(it, destination=it.prepared(is_new=True), lock=threading.Lock())
            self.declaration = declared[it.name] = fresh
        self.destination, self.pages = self.declaration.prepared(), LogPages(self.row)
        self.mirror = client.Mirror(self.pages, self.destination, refusals=self)

    async def advance(self) -> None:
        if not await self.call(self._step) and self.has_more:
            await asyncio.sleep(BACKLOG_SECONDS)

    def redeliver(self, due: Sequence[FailedDelivery]) -> None:
        keys = [(it.source, it.record_id) for it in due]
        with self._using_destination():
            is_tried = not self.row.pending_resync and self.mirror.put(
                lambda: self.pages.present(keys)
            )
        if not is_tried:
            # The rebuild will bring each record again.
            with self.changing_failures():
                failed_deliveries.of(self.row).filter(pk__in=[it.pk for it in due]).update(
                    retry_at=self.lease.now + leases.backoff(0)
                )

    def add(self, refused: client.Refused, events: Sequence[Event]) -> None:
        uids = {_key_of(it): str(it.get("id", "")) for it in events}
        with backend.connections.borrowing(Lane.USUAL), self.changing_failures():
            known = self._failed(refused.reasons)
            for key, reason in refused.reasons.items():
                (failure := Failure(f"Refused: {reason[:300]!r}")).__cause__ = refused
                error, now, (source, id) = self.text_of(failure), self.lease.now, key
                if it := known.get(key):
                    it.event_uid = uids.get(key, it.event_uid)
                    failed_deliveries.note_failure(it, now, error)
                    continue
                values = {
                    "source": source,
                    "record_type": source.partition("#")[0],
                    "record_id": id,
                }
                failed_deliveries.add(self.row, now, error, event_uid=uids.get(key, ""), **values)
                self.failed += 1
        if len(known) < len(refused.reasons):
            logger.warning("The mirror %s goes on without some records. %s", self.row, refused)

    def remove(self, keys: Collection[Key]) -> None:
        if self.failed:
            with backend.connections.borrowing(Lane.USUAL):
                if ids := [it.pk for it in self._failed(keys).values()]:
                    with self.changing_failures():
                        self.failed -= failed_deliveries.of(self.row).filter(pk__in=ids).delete()[0]

    def _failed(self, keys: Collection[Key]) -> dict[Key, FailedDelivery]:
        rows = failed_deliveries.of(self.row).filter(among("record_id", {id for _, id in keys}))
        return {key: it for it in rows if (key := (it.source, it.record_id)) in keys}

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

    @contextmanager
    def _using_destination(self) -> Iterator[None]:
        try:
            with self.declaration.lock, self.lease.running_project_code():
                yield
        except (RetryLater, LeaseLost, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise Failure.of(error) from error

    def _step(self) -> bool:
        """Run one step of the mirror. Returns whether the cursor moved."""
        it = self.row
        with self._using_destination():
            if it.pending_resync:
                self._rebuild(Resync.loads(it.pending_resync))
                with backend.connections.borrowing(Lane.USUAL):
                    self.lease.write(pending_resync="")
            progress = self.mirror.step()
        self.has_more = progress.has_more
        self.has_delivered |= bool(progress.events)
        cursor = progress.cursor or it.cursor
        has_moved: bool = cursor != it.cursor
        if has_moved or it.failures or progress.rebuild_reason:
            anew = {"started_at": self.lease.now} if progress.rebuild_reason else {}
            self.lease.succeed(cursor, **anew)
        return has_moved


def _key_of(event: Event) -> Key:
    return event["record"]["type"], event["record"]["id"]
