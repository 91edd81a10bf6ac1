"""The wire format of /changes."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Any

from django.conf import settings
from orjson import Fragment

from changes.feeds import Change
from changes.log.reading import Page
from changes.utils.times import format_time
from changes.views import POLL_SECONDS, FeedView, Query
from notes.api import including
from notes.finding import not_found
from notes.models import Account, Note
from notes.paths import absolute, note_path, report_path
from notes.topics import topic_key


class NotesFeedView(FeedView):
    cursor_param = "since"
    takes_several_scopes = False
    switches = {**FeedView.switches, "include": "record"}  # noqa: RUF012
    resync = "Read replay_url, skipping each (type, id) you have seen, or resume from next_url"
    # The records of the page that was last read, as JSON, by position.
    records: Mapping[int, str] = MappingProxyType({})

    def read(self, query: Query, *, extras: bool = False) -> Page:
        if "include" not in query.params:
            return super().read(query, extras=extras)
        page = super().read(query, extras=True)
        if not query.is_count_only:
            self.records = including.records(page.events)
            page.keep(len(self.records))
        return page

    def query_string(self, query: Query, cursor: str | None) -> str:
        return super().query_string(query, cursor) + "&include=record" * ("include" in query.params)

    @staticmethod
    def payload(event_id: str, at: datetime, change: Change) -> dict[str, Any]:
        path = report_path if change.type in including.OF_REPORTS else note_path
        # Only the path, since FEEDSITE_URL can change.
        return {
            "type": change.type,
            **change.data,
            "occurred_at": format_time(at),
            "url": path(change.data["id"]),
        }

    def items(self, events: Sequence[tuple[int, str]]) -> str:
        url = f'"url":"{settings.FEEDSITE_URL}'
        items = [
            f'{{"sequence":{at},{start[1:]}{url}{end}'
            for at, payload in events
            # It is the last member, and inside a JSON string a quote is escaped.
            for start, _, end in [payload.rpartition('"url":"')]
        ]
        if self.records:
            pairs = zip(events, items, strict=True)
            items = [f'{item[:-1]},"record":{self.records[at]}}}' for (at, _), item in pairs]
        return f"[{','.join(items)}]"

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

    def scope_text(self, scope: str, value: str) -> str | None:
        if scope != "topic":
            return value
        notes = Note.objects.filter(topic_key=value, is_withdrawn=False).order_by("created_at")
        return notes.values_list("topic", flat=True).first()

    def check_scope(self, scope: str, text: str) -> None:
        if scope == "thread" and not Note.objects.filter(uid=text).exists():
            raise not_found("note", text)
        if scope == "actor_id" and not Account.objects.filter(uid=text).exists():
            raise not_found("account", text)
