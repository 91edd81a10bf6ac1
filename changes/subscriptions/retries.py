"""What handlers and mirrors share: between pages, they retry their failed deliveries."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import transaction

from changes.backends import backend
from changes.subscriptions import failed_deliveries
from changes.subscriptions.declarations import HANDLER
from changes.subscriptions.failures import Failure, without_quote
from changes.subscriptions.models import FailedDelivery
from changes.subscriptions.workers import Worker
from changes.utils import sql

# While new events wait, retries get this share of the time, in turns of about this length.
SHARE, TURN_SECONDS = 0.04, 0.015
TOO_MANY = "It has over {:,} failed deliveries. Mend their cause, or discard them."


class LeaseLost(Exception):
    """The worker must store nothing more."""


class RetryingWorker(Worker):
    # How many failed deliveries `redeliver` takes at once.
    retries_at_once = 1
    # How many the subscription has.
    failed = 0
    next_retries = 0.0

    async def advance(self) -> None:
        """Deliver the next page."""
        await super().step()

    def redeliver(self, due: Sequence[FailedDelivery]) -> None:
        """Remove each, or note its failure."""
        raise NotImplementedError

    async def step(self) -> None:
        try:
            has_due = await self.call(self._retry_some)
            if self.lease.is_held:
                await self.advance()
        except LeaseLost:
            return
        # Reading the page may have numbered writes, and so added an order to resync.
        if not (self.has_more or self.failed) and self.row.kind == HANDLER:
            has_due = await self.call(failed_deliveries.of(self.row).exists)
        if not self.has_more:
            self.next_retries = 0
        self.has_more |= has_due or self.failed > failed_deliveries.MOST

    @contextmanager
    def changing_failures(self) -> Iterator[None]:
        """A transaction that has locked the subscription's row."""
        with transaction.atomic():
            backend.transactions.limit_idleness()
            if not self.lease.write():
                raise LeaseLost
            yield

    def text_of(self, failure: Failure) -> str:
        """Call it in `changing_failures`. A quote may be of a record that was just forgotten."""
        self.first_failure = self.first_failure or failure
        is_safe = self.lease.erasures == self.row.erasures
        return str(failure) if is_safe else without_quote(str(failure))

    def _retry_some(self) -> bool:
        """Returns whether more may be due."""
        rows = failed_deliveries.of(self.row)
        self.failed = rows.count()
        is_stopped = self.failed > failed_deliveries.MOST
        if not self.failed or (
            (started := time.monotonic()) < self.next_retries and not is_stopped
        ):
            return bool(self.failed)
        due = rows.filter(failed_deliveries.is_due(sql.clock())).order_by("retry_at", "pk")
        has_retried = False
        while self.lease.is_held and (some := list(due[: self.retries_at_once])):
            self.redeliver(some)
            has_retried = True
            if not is_stopped and (taken := time.monotonic() - started) > TURN_SECONDS:
                self.next_retries = started + taken / SHARE
                return True
        if has_retried or is_stopped:
            self.failed = rows.count()
        if self.failed > failed_deliveries.MOST:
            raise Failure(TOO_MANY.format(failed_deliveries.MOST))
        return False
