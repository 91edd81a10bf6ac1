"""Builds the messages that a receiver gets for a page of events.

A single event's sequence follows from its position, so a retry has the same sequence. A batch or a
snapshot record may differ when read again, so its sequence is stored before it is sent.
"""

from typing import Any, NamedTuple

import orjson

from changes.client import exact_json
from changes.errors import RetryLater
from changes.log.reading import Page
from changes.models import Event
from changes.subscriptions.reader import Reader, Resync
from changes.utils.ids import digest
from changes.utils.json import to_json
from changes.utils.times import format_time, time_of
from changes.webhooks.models import Webhook

BATCH = "feed.batch"
# For a record of the snapshot, in a wire format that has no `event_type`.
RECORD = "feed.record"


class Message(NamedTuple):
    id: str
    type: str
    timestamp: str
    # JSON.
    data: str
    cursor: str
    # Its last event's position or, in a snapshot, place. None for an order to resync.
    last: int | None
    # Whether its sequence must be stored before it is sent.
    may_vary: bool = False
    # How many events it has.
    size: int = 1

    def sequence(self, webhook: Webhook) -> int:
        """The message's sequence, which rises with each message and is the same on a retry."""
        if self.last is None or self.has_begun(webhook):
            return webhook.sequence
        return self._sequence_after(webhook.sequence)

    def has_begun(self, webhook: Webhook) -> bool:
        return bool(webhook.begun[:1] == [self.id])

    def values_to_begin(self, previous: int) -> dict[str, Any]:
        """The fields to store before sending, given the previous message's sequence."""
        return {"sequence": self._sequence_after(previous), "begun": [self.id, self.last]}

    def _sequence_after(self, previous: int) -> int:
        return max(previous + 1, self.last or 0)

    def body(self, webhook: Webhook) -> bytes:
        content = {
            "type": self.type,
            "sequence": self.sequence(webhook),
            "timestamp": self.timestamp,
            "data": orjson.Fragment(self.data),
        }
        return to_json(
            content | {"cursor": self.cursor, "previous_cursor": webhook.previous_cursor}
        )


def of(webhook: Webhook, reader: Reader, content: Page | Resync) -> list[Message]:
    if isinstance(content, Resync):
        return [Message(*content, last=None)]
    if webhook.batch:
        return [_batch(webhook, reader, content)]
    is_snapshot = content.tags is None
    items = reader.view.each_item(content)
    kinds = [_kind_in(webhook, it) for it in items] if is_snapshot else _kinds(webhook, content)
    messages = []
    for (at, _), kind, item in zip(content.events, kinds, items, strict=True):
        cursor = reader.text(content.cursor_after(at))
        messages.append(Message(_id(webhook, cursor), *kind, item, cursor, at, is_snapshot))
    return messages


def _batch(webhook: Webhook, reader: Reader, page: Page) -> Message:
    # A retry ends where the first try did, whatever has come since.
    events = [it for it in page.events if webhook.begun and it[0] <= webhook.begun[1]]
    events = events or page.events
    last = events[-1][0]
    cursor = reader.text(page.cursor_after(last))
    id = _id(webhook, cursor, [at for at, _ in events])
    timestamp = format_time(time_of(webhook.started_at if page.tags is None else last))
    return Message(id, BATCH, timestamp, reader.view.items(events), cursor, last, True, len(events))


def _id(webhook: Webhook, *parts: object) -> str:
    # After a restart the same event is a new message, with a higher sequence.
    since = [webhook.started_at] if webhook.started_at else []
    return f"msg_{digest(webhook.pk, *parts, *since, size=16)}"


def _kinds(webhook: Webhook, page: Page) -> list[tuple[str, str]]:
    """Each event's type and time."""
    events = Event.objects.filter(feed=webhook.feed, position__in=[at for at, _ in page.events])
    rows = events.order_by("position").values_list("type", "occurred_at")
    if len(rows) < len(page.events):
        raise RetryLater("The page has just been pruned.", seconds=0)
    return [(type, format_time(time)) for type, time in rows]


def _kind_in(webhook: Webhook, item: str) -> tuple[str, str]:
    """A snapshot item's type and time, read from the item, since its event may have been pruned."""
    fields = exact_json.loads(item)
    started = format_time(time_of(webhook.started_at))
    return str(fields.get("event_type", RECORD)), str(fields.get("at", started))


class Outcome(NamedTuple):
    status: int = 0
    error: str = ""
    retry_after: float = 0
    seconds: float = 0

    def __str__(self) -> str:
        is_redirect = 300 <= self.status < 400
        return self.error or f"HTTP {self.status}{', and redirects are not followed' * is_redirect}"
