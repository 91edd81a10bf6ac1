"""What a receiver is to get next. It is read as any client would read it."""

from typing import NamedTuple

import orjson
from django.utils import timezone

from changes.errors import Refusal, RetryLater
from changes.feeds import registry
from changes.models import Event, Head
from changes.utils import sql
from changes.utils.ids import digest, new_id
from changes.utils.json import to_json
from changes.utils.times import format_time
from changes.webhooks.models import Webhook


class Message(NamedTuple):
    id: str
    type: str
    timestamp: str
    # JSON.
    data: str
    cursor: str
    # It only rises, and is the same on each retry.
    sequence: int

    @property
    def is_resync(self) -> bool:
        return self.id.startswith("resync_")

    def body(self, previous_cursor: str) -> bytes:
        content = {
            "type": self.type,
            "sequence": self.sequence,
            "timestamp": self.timestamp,
            "data": orjson.Fragment(self.data),
        }
        return to_json(content | {"cursor": self.cursor, "previous_cursor": previous_cursor})

    def dumps(self) -> str:
        """Without its sequence, which has a column of its own."""
        return to_json(self[:-1]).decode()

    @classmethod
    def loads(cls, text: str, sequence: int) -> "Message":
        return cls._make([*orjson.loads(text), sequence])


def after(webhook: Webhook) -> tuple[list[Message], str]:
    """A page of messages, or just an order to resync, and the cursor that follows."""
    feed = registry[webhook.feed]
    view = feed.view(feed=feed)
    query = view.query_of(webhook.scope_query)
    query.params[view.cursor_param] = webhook.cursor
    try:
        page = view.read(query)
    except Refusal as refusal:
        if refusal.status_code != 410:
            raise
        head, now = refusal.extra["next_cursor"], format_time(timezone.now())
        data = to_json(refusal.detail).decode()
        sequence = _resync_sequence(webhook)
        return [Message(new_id("resync"), "feed.resync", now, data, head, sequence)], head

    events = Event.objects.filter(feed=feed.name, position__in=[at for at, _ in page.events])
    kinds = {row[0]: row[1:] for row in events.values_list("position", "type", "occurred_at")}
    if len(kinds) < len(page.events):
        raise RetryLater("The page has just been pruned.", seconds=0)
    messages, sequence = [], webhook.sequence
    for (at, _), item in zip(page.events, view.each_item(page), strict=True):
        cursor, (type, time) = view.cursor_text(query, page.cursor_after(at)), kinds[at]
        id = f"msg_{digest(webhook.pk, cursor, size=16)}"
        sequence = max(sequence + 1, at)
        messages.append(Message(id, type, format_time(time), item, cursor, sequence))
    # A page's own cursor may stop short of the head, and the webhook would then always be due.
    return messages, view.cursor_text(query, page.cursor if page.has_more else page.end)


def _resync_sequence(webhook: Webhook) -> int:
    """Above that of every message so far, also in a history that a restore has lost."""
    positions = Head.objects.values_list("position", "reserved").get(feed=webhook.feed)
    # The receiver may have taken the message after the last one, though its answer never came.
    return int(max(webhook.sequence + 1, *positions, sql.clock())) + 1


class Outcome(NamedTuple):
    status: int = 0
    error: str = ""
    retry_after: float = 0
    seconds: float = 0

    def __str__(self) -> str:
        is_redirect = 300 <= self.status < 400
        return self.error or f"HTTP {self.status}{', and redirects are not followed' * is_redirect}"
