"""The one feed view. A wire format is a subclass that overrides the small methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from orjson import Fragment
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.feeds import Change, Feed
from changes.log import cursors, reading
from changes.log.cursors import Cursor
from changes.log.reading import Expiry, Page
from changes.utils.times import format_time
from changes.views import parameters
from changes.views.rendering import IgnoreAccept, JSONRenderer
from changes.views.waiting import HOLD, MAX_WAIT, Hold

EXPIRED = {
    Expiry.EPOCH: "This cursor belongs to another epoch: it comes from another node, or this one "
    "was restored or had its epoch rotated.",
    Expiry.RETENTION: "This cursor is older than {retention}.",
    Expiry.PAST_HEAD: "This cursor points past the head of the feed: the database went back to an "
    "older state, or the cursor was altered.",
    Expiry.HISTORY: "This cursor points to an event that the feed's history does not hold: the "
    "database went back to an older state, or the cursor was altered.",
}


@dataclass(slots=True)
class Query:
    params: dict[str, str]
    scope: str | None
    scope_key: str | None
    limit: int
    # Zero unless the client asked to wait and the server can hold its request.
    wait: int


class FeedView(APIView):
    feed: Feed = None  # type: ignore[assignment]  # as_view() sets it
    renderer_classes = (JSONRenderer,)
    content_negotiation_class = IgnoreAccept
    http_method_names = ("get", "head", "options")

    cursor_param = "cursor"
    # The value of the cursor parameter that stands for the head, if the format has one.
    now: str | None = None
    cache_control = "no-store"
    resync = "Reload every record you depend on, then resume from next_cursor"

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # A charset in Content-Type would show a permission class other parameters than are served.
        if request._request.encoding:
            request._request.encoding = "utf-8"
        super().initial(request, *args, **kwargs)

    def get(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        query = self.parse_query(request)
        start = query.params.get(self.cursor_param)
        from_now = start is not None and start == self.now
        cursor = None if start is None or from_now else self.parse_cursor(start, query.scope_key)
        limit = 0 if from_now else query.limit
        page = reading.read(self.feed, cursor, scope_key=query.scope_key, limit=limit)

        next_cursor = cursors.encode(page.cursor, self.label(query.scope_key))
        if page.expiry:
            resync = self.resync_body(query, next_cursor)
            raise Refusal(self.explain(page.expiry), code="cursor_expired", status=410, **resync)
        if query.scope and not page.events:
            self.check_scope(query.scope, query.params[query.scope])
        if query.wait and not page.events and not page.has_more:
            again = self.query_string(query, next_cursor)
            request.META[HOLD] = Hold(
                self.feed.name, query.scope_key, page.cursor, query.wait, again
            )

        caching = "no-store" if "wait" in query.params else self.cache_control
        return Response(self.body(query, page, next_cursor), headers={"Cache-Control": caching})

    def parse_query(self, request: Request) -> Query:
        allowed = (self.cursor_param, "limit", "wait", *self.feed.scopes)
        given = parameters.parse(request, allowed, self.cursor_param)
        scopes = [name for name in self.feed.scopes if name in given]
        if len(scopes) > 1:
            raise parameters.invalid(f"Choose one scope, not {' and '.join(scopes)}.")
        scope = scopes[0] if scopes else None
        key = self.feed.scope_key(scope, self.scope_value(scope, given[scope])) if scope else None
        wait = parameters.whole_number(given, "wait", most=MAX_WAIT, default=0)
        return Query(
            given, scope, key, parameters.limit(given), wait if HOLD in request.META else 0
        )

    def parse_cursor(self, text: str, scope_key: str | None) -> Cursor:
        cursor, label = cursors.decode(text)
        if label == self.label(scope_key):
            return cursor
        if not self.feed.scopes or label.partition(".k")[0] != self.label(None):
            raise cursors.invalid()
        raise Refusal(
            "This cursor was issued for another scope. Send it with the scope it came from, or "
            "start the new scope without it.",
            code="cursor_scope_mismatch",
        )

    def query_string(self, query: Query, cursor: str | None) -> str:
        pairs = {query.scope: query.params[query.scope]} if query.scope else {}
        if cursor:
            pairs[self.cursor_param] = cursor
        pairs["limit"] = str(query.limit)
        if "wait" in query.params:
            pairs["wait"] = query.params["wait"]
        return urlencode(pairs)

    def explain(self, expiry: Expiry) -> str:
        days = (self.feed.retention or timedelta()) / timedelta(days=1)
        kept = f"the feed's {days:g}-day retention" if days else "the oldest event still kept"
        return EXPIRED[expiry].format(retention=kept)

    # The rest is what a format may override.

    @staticmethod
    def payload(event_id: str, at: datetime, change: Change) -> dict[str, Any]:
        """What is stored when the event is appended."""
        return {
            "id": event_id,
            "event_type": change.type,
            "at": format_time(at),
            "subject": change.subject,
            "data": change.data,
        }

    def items(self, events: Sequence[tuple[int, str]]) -> str:
        """The JSON array that a client gets for pairs of position and stored payload.

        It is joined as text: decoding and encoding the events took most of a large page's time.
        """
        return f"[{','.join([payload for _, payload in events])}]"

    def body(self, query: Query, page: Page, next_cursor: str) -> dict[str, Any]:
        events = Fragment(self.items(page.events))
        return {"events": events, "next_cursor": next_cursor, "has_more": page.has_more}

    def resync_body(self, query: Query, next_cursor: str) -> dict[str, Any]:
        return {"resync": self.resync, "next_cursor": next_cursor}

    def label(self, scope_key: str | None) -> str:
        """Ties a cursor to its feed and scope."""
        feed = f".f{self.feed.scope_key('', '')[:6]}"
        return f"{feed}.k{scope_key[:16]}" if scope_key else feed

    def scope_value(self, scope: str, text: str) -> str:
        """The parameter's text as `Change.scopes` spells it."""
        return text

    def check_scope(self, scope: str, text: str) -> None:
        """Called for an empty scoped page. Raise if the scope names nothing."""
