"""What a receiver is to get next. It is read as any client would read it."""

from typing import NamedTuple

import orjson
from django.utils import timezone

from changes.errors import Refusal, RetryLater
from changes.feeds import registry
from changes.models import Event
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

    @property
    def is_resync(self) -> bool:
        return self.id.startswith("resync_")

    def body(self, previous_cursor: str) -> bytes:
        content = {
            "type": self.type,
            "timestamp": self.timestamp,
            "data": orjson.Fragment(self.data),
        }
        return to_json(content | {"cursor": self.cursor, "previous_cursor": previous_cursor})

    def dumps(self) -> str:
        return to_json(tuple(self)).decode()

    @classmethod
    def loads(cls, text: str) -> "Message":
        return cls(*orjson.loads(text))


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
        return [Message(new_id("resync"), "feed.resync", now, data, head)], head

    events = Event.objects.filter(feed=feed.name, position__in=[at for at, _ in page.events])
    kinds = {row[0]: row[1:] for row in events.values_list("position", "type", "occurred_at")}
    if len(kinds) < len(page.events):
        raise RetryLater("The page has just been pruned.", seconds=0)
    messages = []
    for (at, _), item in zip(page.events, view.each_item(page), strict=True):
        cursor, (type, time) = view.cursor_text(query, page.cursor_after(at)), kinds[at]
        id = f"msg_{digest(webhook.pk, cursor, size=16)}"
        messages.append(Message(id, type, format_time(time), item, cursor))
    # A page's own cursor may stop short of the head, and the webhook would then always be due.
    return messages, view.cursor_text(query, page.cursor if page.has_more else page.end)


class Outcome(NamedTuple):
    status: int = 0
    error: str = ""
    retry_after: float = 0
    seconds: float = 0

    def __str__(self) -> str:
        is_redirect = 300 <= self.status < 400
        return self.error or f"HTTP {self.status}{', and redirects are not followed' * is_redirect}"
