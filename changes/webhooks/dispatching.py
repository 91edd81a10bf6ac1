"""Sends for all the webhooks that this process holds, side by side on one event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import Error, connection, connections

from changes.errors import RetryLater
from changes.models import new_token
from changes.utils.rarely import rarely
from changes.webhooks import leases, signing
from changes.webhooks.copies import Adopter
from changes.webhooks.leases import Lease

if TYPE_CHECKING:
    from changes.webhooks.sending import Sender

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS, RENEW_SECONDS = 0.2, 1
# A lookup of a name takes one of these, and may hang.
DNS_THREADS = 64


def run(stop: threading.Event) -> None:
    with ThreadPoolExecutor(1, "webhooks") as database:
        try:
            asyncio.run(Dispatcher(database).run(stop))
        finally:
            database.submit(connections.close_all)


class Dispatcher:
    def __init__(self, database: ThreadPoolExecutor) -> None:
        self.database, self.holder = database, new_token()
        self.adopter = Adopter()
        self.tasks: dict[str, asyncio.Task[None]] = {}

    @cached_property
    def sender(self) -> "Sender":
        # Imported here, since it adds megabytes to nodes that have no webhook.
        from changes.webhooks.sending import Sender

        return Sender()

    async def run(self, stop: threading.Event) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(DNS_THREADS))
        renewed_at = 0.0
        while not stop.is_set():
            self.tasks = {id: task for id, task in self.tasks.items() if not task.done()}
            try:
                if self.tasks and time.monotonic() - renewed_at > RENEW_SECONDS:
                    await self.call(leases.renew, self.holder, list(self.tasks))
                    renewed_at = time.monotonic()
                if await self.call(self.adopter.check):
                    for id in await self.call(leases.due, self.holder, list(self.tasks)):
                        self.tasks[id] = asyncio.create_task(self.deliver(id))
            except (Error, RetryLater) as error:
                _warn(error)
            await asyncio.sleep(POLL_SECONDS)

    async def deliver(self, id: str) -> None:
        try:
            if lease := await self.call(Lease.take, id, self.holder):
                await self.send_all(lease)
                await self.call(lease.release)
        except Exception as error:
            _warn(error)
            await asyncio.sleep(1)

    async def send_all(self, lease: Lease) -> None:
        webhook = lease.webhook
        while lease.is_held and (messages := await self.call(lease.next_messages)):
            for message in messages:
                if not lease.is_held:
                    return
                body = message.body(webhook.previous_cursor)
                secrets = signing.secrets_at(webhook, lease.now)
                outcome = await self.sender.post(webhook.url, secrets, message.id, body)
                await self.call(lease.record, message, outcome)

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        def work() -> T:
            try:
                return function(*args)
            except Error:
                connection.close()
                raise

        return await asyncio.get_running_loop().run_in_executor(self.database, work)


@rarely
def _warn(error: Exception) -> None:
    trace = None if isinstance(error, Error | RetryLater) else error
    logger.error("Webhooks wait to be sent: %s", error, exc_info=trace)
