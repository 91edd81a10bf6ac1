"""Delivers batches while a lease is held. Each kind of subscription supplies `deliver`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from django.db import Error
from django.utils.module_loading import import_string

from changes.errors import Refusal, RetryLater
from changes.log import cursors, reading
from changes.log.reading import Page
from changes.models import Description, Event
from changes.recovery import epochs, witness
from changes.subscriptions.failures import Failure, without_quote
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import BaseSubscription
from changes.subscriptions.reader import Reader, Resync, snapshot_at

T = TypeVar("T")

SKIPS_KEPT = 100
# The pause between two reads, while another process numbers the backlog.
BACKLOG_SECONDS = 0.01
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
                    skipped = [await self.call(self._name_of, batch.content)]
                    values = self.record_of_skip(skipped, operator, failure)
                    await self.call(lambda: self.pass_over(batch, **values))  # noqa: B023
                    return skipped
        return []

    def record_of_skip(self, skipped: list[str], operator: str, failure: Failure) -> dict[str, Any]:
        records = [[self.lease.now, operator, it, without_quote(str(failure))] for it in skipped]
        return {"skipped": [*records, *self.row.skipped][:SKIPS_KEPT]}

    def pass_over(self, batch: Batch, **values: Any) -> None:
        if not self.lease.succeed(batch.cursor, **values):
            raise Refusal(f"Another worker has taken {self.row} over, so nothing was skipped.")

    def _name_of(self, page: Page) -> str:
        [(at, _)] = page.events
        events = Event.objects.filter(feed=self.row.feed, position=at)
        if uid := events.values_list("uid", flat=True).first():
            return str(uid)
        described = Description.objects.filter(feed=self.row.feed, place=at).first()
        return str(described or f"the event at {at}")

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
            page = self.reader.read(it.cursor, limit)
        except (Error, RetryLater):
            raise
        except Exception as error:
            if isinstance(error, Refusal) and error.status_code == 410:
                return self._order_resync(Resync.new(error.detail))
            raise unreadable(error) from error
        self.has_more, cursor = page.has_more, self.reader.after(page)
        if page.events and not self._is_noted(page):
            self.has_more = True
            return None
        if page.events:
            return Batch(page, cursor)
        if cursor != it.cursor or it.failures:
            self.lease.succeed(cursor)
        return None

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

    def _order_resync(self, order: Resync) -> Batch | None:
        head = cursors.decode(order.cursor)[0]
        place = self.reader.place(snapshot_at(head) if self.row.resyncs_with_snapshot else head)
        self.lease.write(pending_resync=order.dumps(), **place, **self.row.values_to_start_anew())
        return Batch(order, self.row.cursor) if self.lease.is_held else None


def unreadable(error: Exception) -> Failure:
    """The Failure for an error in the feed's own view."""
    return Failure.of(error, "The feed cannot be read")


def worker_class(row: BaseSubscription) -> type[Worker]:
    found: type[Worker] = import_string(row.workers[row.kind])
    return found
