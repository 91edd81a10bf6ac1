"""Sends a webhook's messages one after another, and stores how each went."""

import asyncio
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

from django.db import Error

from changes.errors import RetryLater
from changes.subscriptions.failures import Failure, without_quote
from changes.subscriptions.reader import Resync
from changes.subscriptions.workers import Batch, Worker, unreadable
from changes.utils import sql
from changes.views.parameters import DEFAULT_LIMIT
from changes.webhooks import messages, signatures
from changes.webhooks.messages import Message, Outcome
from changes.webhooks.sender import Sender

ATTEMPTS_KEPT = 10

# A sender's connections belong to one event loop.
_senders: WeakKeyDictionary[asyncio.AbstractEventLoop, Sender] = WeakKeyDictionary()


class WebhookWorker(Worker):
    blocks = False
    # The sequence of the last message sent.
    sequence = 0
    # The size of a batch, once the receiver has found a larger one too large.
    halved = 0

    @property
    def page_size(self) -> int:
        return self.halved or int(self.row.batch or DEFAULT_LIMIT)

    async def deliver(self, batch: Batch) -> None:
        page = await self.call(self.messages_of, batch)
        for message, following in zip_longest(page, page[1:]):
            if message.may_vary and not message.has_begun(self.row):
                await self.call(self.begin, message)
            if not self.lease.is_held:
                return
            if self.lease.erasures != self.row.erasures:
                # The rest of the page may hold text that has just been forgotten.
                self.row.erasures, self.has_more = self.lease.erasures, True
                return
            outcome = await self.post(message)
            if outcome.status == 413 and message.size > 1:
                self.halved, self.has_more = message.size // 2, True
                return
            await self.call(self.record, message, outcome, batch, following)

    async def post(self, message: Message) -> Outcome:
        if (loop := asyncio.get_running_loop()) not in _senders:
            _senders[loop] = Sender()
        secrets = signatures.secrets_at(self.row, self.lease.now)
        return await _senders[loop].post(self.row.url, secrets, message.id, message.body(self.row))

    async def close(self) -> None:
        if sender := _senders.pop(asyncio.get_running_loop(), None):
            await sender.close()

    def messages_of(self, batch: Batch) -> list[Message]:
        try:
            return messages.of(self.row, self.reader, batch.content)
        except (Error, RetryLater):
            raise
        except Exception as error:
            raise unreadable(error) from error

    def begin(self, message: Message) -> None:
        self.lease.write(**message.values_to_begin(self.row.sequence))

    def record(
        self, message: Message, outcome: Outcome, batch: Batch, following: Message | None = None
    ) -> None:
        """Store an attempt, and begin `following` in the same write. Raises Failure unless 2xx."""
        self.sequence, took = message.sequence(self.row), round(outcome.seconds * 1000)
        is_taken = 200 <= outcome.status < 300
        # A success reuses the lease's time to save a query: there may be hundreds a second.
        at = self.lease.now if is_taken else sql.clock()
        attempt = [at, message.type, without_quote(str(outcome)), took]
        attempts = [attempt, *self.row.attempts][:ATTEMPTS_KEPT]
        if not is_taken:
            pause = "The receiver answered 410." * (outcome.status == 410)
            values = {
                "attempts": attempts,
                "failing_at": message.last if message.size == 1 else None,
            }
            raise Failure(
                str(outcome), at=at, retry_after=outcome.retry_after, pause=pause, **values
            )
        is_last = isinstance(batch.content, Resync) or message.last == batch.content.events[-1][0]
        # A batch that is retried may end before its page does.
        self.has_more |= not is_last and bool(self.row.batch)
        begins = following and following.may_vary and following.values_to_begin(self.sequence)
        self.lease.succeed(
            batch.cursor if is_last else message.cursor,
            previous_cursor=message.cursor,
            attempts=attempts,
            **(begins or self._ended()),
        )

    def pass_over(self, batch: Batch, **values: Any) -> None:
        super().pass_over(batch, **values, **self._ended())

    def _ended(self) -> dict[str, Any]:
        return {"sequence": self.sequence, "begun": []}
