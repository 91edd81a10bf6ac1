"""Reads a feed for a subscription, through its view, as an HTTP client would."""

from typing import Any, NamedTuple

import orjson
from django.utils import timezone

from changes.feeds import Feed, registry
from changes.log import cursors, reading
from changes.log.cursors import Cursor
from changes.log.reading import Page
from changes.subscriptions.models import BaseSubscription
from changes.utils import sql
from changes.utils.ids import new_id
from changes.utils.json import to_json
from changes.utils.times import format_time
from changes.views import FeedView

RESYNC = "feed.resync"


class Reader:
    def __init__(self, feed: Feed, scope_query: str) -> None:
        self.feed = feed
        self.view: FeedView = feed.view(feed=feed)
        self.query = self.view.query_of(scope_query)
        # Deliver the events that exist before numbering later writes.
        self.query.is_woken = True

    @classmethod
    def of(cls, row: BaseSubscription) -> "Reader":
        return cls(registry[row.feed], row.scope_query)

    def read(self, cursor: str, limit: int) -> Page:
        """Read a page. Raises the Refusal that a client would get."""
        self.query.params[self.view.cursor_param], self.query.limit = cursor, limit
        return self.view.read(self.query)

    def text(self, cursor: Cursor) -> str:
        return self.view.cursor_text(self.query, cursor)

    def after(self, page: Page) -> str:
        # Use the head once caught up: `page.cursor` may stop short, and stay due for ever.
        return self.text(page.cursor if page.has_more else page.end)

    def start(self, where: str) -> Cursor:
        """The cursor to start from. It is never blank, so pruning unread events causes a resync."""
        if where == "start":
            return reading.oldest(self.feed)
        head = reading.read(self.feed, None, limit=0).end
        return snapshot_at(head) if where == "snapshot" else head

    def place(self, cursor: Cursor) -> dict[str, Any]:
        """The values that make a subscription begin anew at a cursor."""
        return {"cursor": self.text(cursor), "position": cursor.position, "started_at": sql.clock()}


def snapshot_at(head: Cursor) -> Cursor:
    return head._replace(place=cursors.SNAPSHOT.place)


class Resync(NamedTuple):
    """An order to resync, as `BaseSubscription.pending_resync` stores it."""

    id: str
    type: str
    timestamp: str
    # The body of the 410, as JSON.
    data: str
    cursor: str

    @classmethod
    def new(cls, body: Any) -> "Resync":
        now = format_time(timezone.now())
        return cls(new_id("resync"), RESYNC, now, to_json(body).decode(), body["next_cursor"])

    @classmethod
    def because(cls, message: str, reader: Reader, head: Cursor) -> "Resync":
        """An order to resync for a reason other than an expired cursor."""
        rest = reader.view.resync_body(reader.query, reader.text(head._replace(place=None)))
        return cls.new({"code": "cursor_expired", "message": message, **rest})

    @classmethod
    def loads(cls, text: str) -> "Resync":
        return cls(*orjson.loads(text))

    def as_event(self) -> dict[str, Any]:
        event = {"id": self.id, "event_type": self.type, "at": self.timestamp, "subject": {}}
        return event | {"data": orjson.loads(self.data), "context": {}}

    def dumps(self) -> str:
        return to_json(tuple(self)).decode()

    @property
    def message(self) -> str:
        return str(orjson.loads(self.data)["message"])
