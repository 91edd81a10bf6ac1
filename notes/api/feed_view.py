"""The wire format of /changes."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from orjson import Fragment

from changes.feeds import Change
from changes.log.reading import Page
from changes.utils.times import format_time
from changes.views import FeedView, Query
from notes.finding import not_found
from notes.models import Account, Note
from notes.paths import absolute, note_path, report_path
from notes.topics import topic_key

POLL_SECONDS = 10


class NotesFeedView(FeedView):
    cursor_param = "since"
    now = "now"
    resync = "Read replay_url, skipping each (type, id) you have seen, or resume from next_url"

    @staticmethod
    def payload(event_id: str, at: datetime, change: Change) -> dict[str, Any]:
        path = report_path if change.type == "report" else note_path
        # Only the path, since FEEDSITE_URL can change.
        return {
            "type": change.type,
            **change.data,
            "occurred_at": format_time(at),
            "url": path(change.data["id"]),
        }

    def items(self, events: Sequence[tuple[int, str]]) -> str:
        items = ",".join([f'{{"sequence":{at},{payload[1:]}' for at, payload in events])
        # Inside a JSON string a quote is escaped, so this matches the member alone.
        return f"[{items}]".replace('"url":"/', f'"url":"{settings.FEEDSITE_URL}/')

    def body(self, query: Query, page: Page, next_cursor: str) -> dict[str, Any]:
        return {
            "items": Fragment(self.items(page.events)),
            "next_cursor": next_cursor,
            "next_url": self.url(query, next_cursor),
            "has_more": page.has_more,
            "poll_after_seconds": 0 if page.has_more or query.wait else POLL_SECONDS,
            "node": settings.FEEDSITE_URL,
        }

    def resync_body(self, query: Query, next_cursor: str) -> dict[str, Any]:
        urls = {"next_url": self.url(query, next_cursor), "replay_url": self.url(query, None)}
        return super().resync_body(query, next_cursor) | urls

    def url(self, query: Query, cursor: str | None) -> str:
        return absolute(f"/changes?{self.query_string(query, cursor)}")

    def scope_value(self, scope: str, text: str) -> str:
        return topic_key(text) if scope == "topic" else text

    def check_scope(self, scope: str, text: str) -> None:
        if scope == "thread" and not Note.objects.filter(uid=text).exists():
            raise not_found("note", text)
        if scope == "actor_id" and not Account.objects.filter(uid=text).exists():
            raise not_found("account", text)
