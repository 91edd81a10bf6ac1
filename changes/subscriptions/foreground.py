"""Runs one subscription in the caller's own thread and transaction, for `skip` and for tests."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import async_to_sync, sync_to_async
from django.db import Error, connection
from django.db.models import QuerySet

from changes.client.connections import Lane
from changes.errors import Refusal
from changes.subscriptions import actions, failed_deliveries, leases
from changes.subscriptions.failures import Failure
from changes.subscriptions.lag import Lag
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import BaseSubscription
from changes.subscriptions.workers import RESYNC_IS_NEXT, Worker, worker_class
from changes.utils.threads import as_job, in_background

T = TypeVar("T")


def skip(row: BaseSubscription, operator: str, *, every: bool = False) -> list[str]:
    """Skip the event that fails, and record the skip. Returns what was skipped.

    Only delivery shows which event of a batch fails, so the events before it are delivered. Of
    failed deliveries it discards the oldest, or `every` one.
    """
    check_skippable(row)
    if row.has_failed_deliveries:
        ids = list(_discardable(row).values_list("pk", flat=True)[: None if every else 1])
        return failed_deliveries.discard(row, ids, operator)

    async def skip_if_unchanged(worker: Worker) -> list[str]:
        if worker.row.failure != row.failure:
            raise Refusal(f"Nothing was skipped, since {row} no longer fails as it did.")
        return await worker.skip(operator)

    try:
        return work(row, skip_if_unchanged)
    except Failure as failure:
        raise Refusal(f"Nothing was skipped, since no event is the cause. {failure}") from None


def retry(row: BaseSubscription) -> None:
    """Retry at once, here unless the subscription is paused or a worker is running it."""
    actions.check_runnable(row)
    actions.check_not_a_copy(row)
    failed_deliveries.retry(row)
    if not (row.paused or row.holder):
        with suppress(Refusal):
            work(row, lambda worker: worker.run())


def _discardable(row: BaseSubscription) -> QuerySet[Any]:
    return failed_deliveries.of(row).exclude(record_type="").order_by("pk")


def check_skippable(row: BaseSubscription) -> None:
    """Raises a Refusal that says why the subscription has no event to skip."""
    actions.check_runnable(row)
    actions.check_not_a_copy(row)
    if row.has_failed_deliveries:
        if _discardable(row).exists():
            return
        if failed_deliveries.of(row).exists():
            raise Refusal(failed_deliveries.NEVER_DISCARDED)
        raise Refusal(f"{row} has no failed delivery, so it has nothing to skip.")
    if not row.failures:
        raise Refusal(f"{row} is not failing, so it has nothing to skip.")
    row.check_resumable()
    if row.is_stalled:
        raise Refusal(f"{row} hangs, and only an event that fails can be skipped.")
    if Lag(row).is_resync_next:
        raise Refusal(RESYNC_IS_NEXT)


def work(row: BaseSubscription, action: Callable[[Worker], Awaitable[T]]) -> T:
    """Run `action` under the lease, even if the subscription is paused or waiting to retry."""

    async def act(lease: Lease) -> T:
        worker = worker_class(row)(lease, _call)
        try:
            return await action(worker)
        finally:
            await worker.close()

    with _holding(row) as lease:
        return async_to_sync(act)(lease)


async def _call(function: Callable[..., T], /, *args: Any) -> T:
    """Run `function` on the thread that called `work`."""
    return await sync_to_async(function)(*args)


@contextmanager
def _holding(row: BaseSubscription) -> Iterator[Lease]:
    take = partial(Lease.take, type(row), row.pk, at_once=True, even_if_paused=True)
    if not (lease := async_to_sync(leases.wait_for)(lambda: _call(take))):
        raise Refusal(f"A worker is running {row} just now. Pause it, and try again.")
    done = threading.Event()
    # Inside a transaction, no other connection sees the lease, so it needs no renewal.
    if not connection.in_atomic_block:
        threading.Thread(target=_renew, args=(lease, done), daemon=True).start()
    try:
        yield lease
    finally:
        done.set()
        lease.release()


@in_background()
def _renew(lease: Lease, done: threading.Event) -> None:
    while not done.wait(leases.RENEW_SECONDS):
        with suppress(Error), as_job(Lane.URGENT):
            lease.renew()
