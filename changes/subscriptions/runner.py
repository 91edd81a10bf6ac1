"""Runs subscriptions of every kind side by side, from one event loop.

Webhooks share the runner's thread for their queries. A function or a mirror has a thread of its
own, so one that hangs keeps only its connection from the others.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import Error
from django.db.models import Q

from changes.backends import backend
from changes.client.connections import Lane
from changes.errors import RetryLater
from changes.log import ends
from changes.subscriptions import due, leases
from changes.subscriptions.declarations import declared
from changes.subscriptions.due import Scan
from changes.subscriptions.failover import Adopter
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import BaseSubscription, Subscription, tables
from changes.subscriptions.threads import Numbering
from changes.subscriptions.workers import worker_class
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute
from changes.utils.threads import DatabaseThread

logger = logging.getLogger(__name__)

# Seconds between looks at the heads that any subscription waits for, and an urgent one.
LOOK_SECONDS, POLL_SECONDS = 0.2, 0.025
# While no head moves, the subscriptions' own rows are scanned after this many looks.
QUIET_LOOKS = 5
# After news, more is likely: for `BUSY_SECONDS`, polls come every `BUSY_POLL_SECONDS`.
BUSY_SECONDS, BUSY_POLL_SECONDS = 0.25, 0.005
# Each DNS lookup for a webhook takes a thread, and may hang.
DNS_THREADS = 64


def is_needed() -> bool:
    return any(table.is_in_use() for table in tables())


def run(stop: threading.Event, names: Collection[str] = ()) -> None:
    """Run the named subscriptions, or all, until `stop` is set."""
    runner = Runner(stop, names)
    runner.finish(runner.run())


def run_once(stop: threading.Event, names: Collection[str] = ()) -> bool:
    """Run each subscription until it has caught up or failed. Named ones are retried at once.

    Returns False if the run was interrupted, as by a database error.
    """
    runner = Runner(stop, names)
    runner.finish(runner.run_once())
    return not (runner.was_interrupted or stop.is_set())


class Runner:
    def __init__(self, stop: threading.Event, names: Collection[str]) -> None:
        self.stop, self.names = stop, names
        self.database, self.adopter = DatabaseThread("subscriptions", Lane.URGENT), Adopter()
        self.numbering = Numbering()
        # All three are keyed by the subscription's name.
        self.tasks: dict[str, asyncio.Task[bool]] = {}
        self.leases: dict[str, Lease] = {}
        self.threads: dict[str, DatabaseThread] = {}
        self.last_scan, self.look_at, self.looks = Scan([], {}, {}), 0.0, 0
        self.busy_until = 0.0
        # Set when a function or a mirror has delivered and ended. Its next event may be waiting.
        self.delivered = asyncio.Event()
        self.must_scan = self.was_interrupted = False

    def finish(self, work: Coroutine[Any, Any, None]) -> None:
        async def main() -> None:
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(DNS_THREADS))
            await work

        try:
            asyncio.run(main())
        finally:
            deadline = time.monotonic() + 1
            threads = [self.database, *self.threads.values(), *self.numbering.threads.values()]
            for thread in threads:
                thread.end()
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))

    async def run(self) -> None:
        await self.database.call(_warn_of_unmigrated)
        while not self.stop.is_set():
            try:
                await self.renew_leases()
                must_scan, self.must_scan = self.must_scan, False
                for row in await self.database.call(self.find_due, list(self.tasks), must_scan):
                    self.start(row)
            except Exception as error:
                _warn(error)
                self.last_scan = Scan([], {}, {})
            is_urgent = (
                self.last_scan.urgent_heads
                or self.must_scan
                or self.tasks.keys() & self.threads.keys()
            )
            with suppress(TimeoutError):
                async with asyncio.timeout(self.poll_seconds if is_urgent else LOOK_SECONDS):
                    await self.delivered.wait()
            self.delivered.clear()

    @property
    def poll_seconds(self) -> float:
        return BUSY_POLL_SECONDS if time.monotonic() < self.busy_until else POLL_SECONDS

    def find_due(self, busy: list[str], must_scan: bool) -> list[BaseSubscription]:
        while not (must_scan or self.needs_scan(bool(busy))):
            if busy or self.stop.is_set():
                return []
            # Nothing else needs this thread, and sleeping here costs half as much as in the loop.
            backend.connections.release()
            time.sleep(self.poll_seconds)
        self.last_scan, self.looks = Scan([], {}, {}), 0
        self.look_at = time.monotonic() + LOOK_SECONDS
        if filled := self.adopter.check():
            self.last_scan = due.scan(filled, busy, self.names, self.numbering.catch_up)
        return self.last_scan.due

    def needs_scan(self, is_busy: bool) -> bool:
        if time.monotonic() < self.look_at:
            return ends.have_moved(self.last_scan.urgent_heads)
        self.look_at, self.looks = time.monotonic() + LOOK_SECONDS, self.looks + 1
        heads = self.last_scan.heads
        is_quiet = heads and not (is_busy or self.last_scan.due or self.adopter.is_undecided)
        return not is_quiet or self.looks >= QUIET_LOOKS or ends.have_moved(heads)

    async def run_once(self) -> None:
        while await self.database.call(self.adopter.check) and self.adopter.is_undecided:
            await asyncio.sleep(LOOK_SECONDS)
        for row in await self.database.call(self.active):
            self.start(row, at_once=bool(self.names), waits=True)
        while self.tasks and not self.stop.is_set():
            await asyncio.wait(self.tasks.values(), timeout=LOOK_SECONDS)
            try:
                await self.renew_leases()
            except Error as error:
                _warn(error)

    def active(self) -> list[BaseSubscription]:
        chosen = Q(pk__in=self.names) if self.names else ~leases.is_waiting(sql.clock())
        return [row for it in tables() for row in leases.allowed(it).filter(chosen, paused="")]

    def start(self, row: BaseSubscription, at_once: bool = False, waits: bool = False) -> None:
        def forget(task: asyncio.Task[bool]) -> None:
            del self.tasks[row.pk]
            self.leases.pop(row.pk, None)
            if row.is_urgent:
                # The last scan skipped this row, and an event may have come since its last read.
                self.must_scan = True
                if not task.cancelled() and task.result():
                    self.busy_until = time.monotonic() + BUSY_SECONDS
                    self.delivered.set()

        self.tasks[row.pk] = asyncio.create_task(self.run_worker(row, at_once, waits))
        self.tasks[row.pk].add_done_callback(forget)

    async def run_worker(self, row: BaseSubscription, at_once: bool, waits: bool) -> bool:
        """Run one subscription. True if it delivered. With `waits`, wait for another's lease."""
        has_delivered = False
        try:
            kind = worker_class(row)
            if kind.blocks and row.pk not in self.threads:
                self.threads[row.pk] = DatabaseThread(f"subscription {row}")
            call = self.threads.get(row.pk, self.database).call
            take = partial(Lease.take, type(row), row.pk, at_once=at_once)
            if not (lease := await (leases.wait_for(lambda: call(take)) if waits else call(take))):
                return False
            self.leases[row.pk], worker = lease, kind(lease, call)
            try:
                await worker.run()
                has_delivered = worker.has_delivered
                # While events keep coming, reading again costs less than a scan and a new lease.
                while worker.has_delivered and row.is_urgent and not (waits or self.stop.is_set()):
                    worker.has_more, worker.has_delivered = True, False
                    await worker.run()
            except RetryLater as error:
                await self.back_off(error)
            del self.leases[row.pk]
            await call(lease.release)
        except Exception as error:
            self.leases.pop(row.pk, None)
            await self.back_off(error)
            return False
        return has_delivered

    async def back_off(self, error: Exception) -> None:
        self.was_interrupted = True
        _warn(error)
        await asyncio.sleep(1)

    async def renew_leases(self) -> None:
        for name, lease in list(self.leases.items()):
            is_lost = lease.needs_renewal and not await self.database.call(lease.renew)
            if is_lost and self.leases.get(name) is lease:
                # The worker's call may never return, so the next worker gets a new thread.
                self.tasks[name].cancel()
                if thread := self.threads.pop(name, None):
                    thread.abandon()


def _warn_of_unmigrated() -> None:
    if declared:
        stored = Subscription.objects.filter(Subscription.runnable()).values_list("pk", flat=True)
        if names := declared.keys() - set(stored):
            logger.warning(
                "Subscriptions wait for the migrate command: %s", ", ".join(sorted(names))
            )


@once_a_minute
def _warn(error: Exception) -> None:
    trace = None if isinstance(error, Error | RetryLater) else error
    logger.error("Subscriptions have to wait: %s", error, exc_info=trace)
