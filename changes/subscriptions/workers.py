"""Delivers batches while a lease is held. Each kind of subscription supplies `deliver`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from django.db import Error
from django.utils.module_loading import import_string

from changes.errors import Refusal, RetryLater
from changes.log import cursors, reading
from changes.log.cursors import Cursor
from changes.log.reading import Page
from changes.models import Event
from changes.recovery import epochs, witness
from changes.subscriptions import actions, status
from changes.subscriptions.declarations import HANDLER
from changes.subscriptions.failures import Failure
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import BaseSubscription
from changes.subscriptions.reader import Reader, Resync, snapshot_at
from changes.utils.times import microseconds_of

T = TypeVar("T")

# The pause between two reads, while another process numbers the backlog.
BACKLOG_SECONDS = 0.01
UNREADABLE = "The feed cannot be read"
RESYNC_IS_NEXT = "An order to resync comes next, and that is never skipped."


class Call(Protocol):
    """Runs a function on a thread that may use the database."""

    def __call__(self, function: Callable[..., T], /, *args: Any) -> Awaitable[T]: ...


class Batch(NamedTuple):
    """A page that has events, or an order to resync."""

    content: Page | Resync
    # The cursor to store once the batch is delivered.
    cursor: str


class Worker:
    # Whether `deliver` may block, and so needs a thread of its own.
    blocks: ClassVar[bool] = True

    def __init__(self, lease: Lease, call: Call) -> None:
        self.lease, self.row, self.call = lease, lease.row, call
        self.has_more, self.has_delivered = True, False
        # The first that did not stop the worker, such as one that became a failed delivery.
        self.first_failure: Failure | None = None

    async def deliver(self, batch: Batch) -> None:
        """Deliver the batch and call `lease.succeed`, or raise a Failure."""
        raise NotImplementedError

    async def close(self) -> None:
        """Close any connection that would otherwise be kept for the next worker."""

    @property
    def page_size(self) -> int:
        return int(self.row.batch_size)

    async def run(self) -> Failure | None:
        """Deliver until the subscription has caught up, failed or lost its lease."""
        try:
            while self.has_more and self.lease.is_held:
                await self.step()
        except Failure as failure:
            error = failure
        except (Error, RetryLater):
            raise
        except Exception as unexpected:
            (error := Failure.of(unexpected)).__cause__ = unexpected
        else:
            return None
        await self.call(self.lease.fail, error)
        return error

    async def step(self) -> None:
        cursor = self.row.cursor
        if batch := await self.call(self.next_batch, self.page_size):
            await self.deliver(batch)
            self.has_delivered = True
        elif self.has_more and cursor == self.row.cursor:
            await asyncio.sleep(BACKLOG_SECONDS)

    async def skip(self, operator: str) -> list[str]:
        """Deliver the next batch's events one at a time, and go past the first that fails.

        Returns what it skipped, which is nothing if none of them fails.
        """
        left = self.row.batch_size
        while left and self.has_more and self.lease.is_held:
            if batch := await self.call(self.next_batch, 1):
                left -= 1
                try:
                    await self.deliver(batch)
                except Failure as failure:
                    # The cursor expired after the skip had begun.
                    if isinstance(batch.content, Resync):
                        raise Refusal(RESYNC_IS_NEXT) from None
                    name = await self.call(self._name_of, batch.content)
                    skips = [(name, str(failure))]
                    skipped = actions.with_skips(self.row, self.lease.now, operator, skips)
                    await self.call(partial(self.pass_over, batch, skipped=skipped))
                    return [name]
        return []

    def pass_over(self, batch: Batch, **values: Any) -> None:
        if not self.lease.succeed(batch.cursor, **values):
            raise Refusal(f"Another worker has taken {self.row} over, so nothing was skipped.")

    def _name_of(self, page: Page) -> str:
        [(at, _)] = page.events
        named = status.event_at(self.row.feed, at)
        return (
            named.id or f"{named.record_type} {named.record_id}" if named else f"the event at {at}"
        )

    def next_batch(self, limit: int) -> Batch | None:
        """Read the next batch. If the page is empty, move the cursor past it and return None."""
        it = self.row
        try:
            self.reader = Reader.of(it)
            # Ignore a `pending_resync` from an earlier epoch, which a restore may have revived.
            if (
                it.pending_resync
                and cursors.decode(it.cursor)[0].epoch == epochs.current(it.feed).token
            ):
                return Batch(Resync.loads(it.pending_resync), it.cursor)
            page = self._read(it.cursor, limit)
            return self._batch_of(page) if isinstance(page, Page) else self._expired(page, limit)
        except (Error, RetryLater):
            raise
        except Exception as error:
            raise unreadable(error) from error

    def _read(self, cursor: str, limit: int) -> Page | Refusal:
        try:
            return self.reader.read(cursor, limit)
        except Refusal as refusal:
            if refusal.status_code != 410:
                raise
            return refusal

    def _batch_of(self, page: Page, epoch: str = "") -> Batch | None:
        """With an `epoch`, the page's cursors get that one in place of their own."""
        if page.events and not self._is_noted(page):
            self.has_more = True
            return None
        if epoch:
            page.end, page.cursor = (it._replace(epoch=epoch) for it in (page.end, page.cursor))
        self.has_more, cursor = page.has_more or bool(epoch), self.reader.after(page)
        if page.events:
            return Batch(page, cursor)
        if cursor != self.row.cursor or self.row.failures:
            self.lease.succeed(cursor)
        return None

    def _expired(self, refusal: Refusal, limit: int) -> Batch | None:
        """First the events from before a new epoch, if the cursor is still part of the history.

        The cursor keeps its old epoch meanwhile, so that the order to resync cannot be lost.
        """
        old, epoch = cursors.decode(self.row.cursor)[0], epochs.current(self.row.feed)
        same = old._replace(epoch=epoch.token, place=None)
        page = self._read(self.reader.text(same), limit)
        if isinstance(page, Refusal):
            # With no snapshot to follow, a handler gets every event that is left.
            start = self.reader.start("start" if self.row.kind == HANDLER else "now")
            return self._order_resync(refusal.message, start)
        if old.place is None and page.events:
            span = (page.events[0][0], page.events[-1][0])
            events = Event.objects.filter(feed=self.row.feed, position__range=span)
            later = events.filter(committed_at__gt=microseconds_of(epoch.started_at))
            end = later.order_by("position").values_list("position", flat=True).first()
            if count := sum(not end or at < end for at, _ in page.events):
                page.keep(count)
                return self._batch_of(page, old.epoch)
        elif old.place is None and page.has_more:
            return self._batch_of(page, old.epoch)
        return self._order_resync(
            refusal.message, same if page.events or page.has_more else page.end
        )

    def _is_noted(self, page: Page) -> bool:
        """Put the page's events in the state first, or a failover that lost them would look safe.

        False if the page must be read again.
        """
        feed, last = self.reader.feed, page.events[-1][0]
        if witness.has_noted(feed.name, last):
            return True
        witness.note(feed.name, last)
        # The check may have seen a database that was restored after the page was read.
        return witness.has_noted(feed.name, last) and not reading.peek(feed, page.end).expiry

    def _order_resync(self, message: str, head: Cursor) -> Batch | None:
        order, self.has_more = Resync.because(message, self.reader, head), True
        place = self.reader.place(snapshot_at(head) if self.row.resyncs_with_snapshot else head)
        self.lease.write(pending_resync=order.dumps(), **place, **self.row.values_to_start_anew())
        return Batch(order, self.row.cursor) if self.lease.is_held else None


def unreadable(error: Exception) -> Failure:
    """The Failure for an error in the feed's own view."""
    return Failure.of(error, UNREADABLE)


def worker_class(row: BaseSubscription) -> type[Worker]:
    found: type[Worker] = import_string(row.workers[row.kind])
    return found
