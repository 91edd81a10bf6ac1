"""The one feed view. A wire format is a subclass that overrides the small methods."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ClassVar
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.utils.module_loading import import_string
from orjson import Fragment
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.schemas.inspectors import DefaultSchema
from rest_framework.views import APIView

from changes.errors import Refusal
from changes.feeds import Change, Feed
from changes.log import cursors, reading
from changes.log.cursors import Cursor
from changes.log.reading import Expiry, Page
from changes.utils.times import format_time
from changes.views import frames, parameters, scopes
from changes.views.renderers import IgnoreAccept, JSONRenderer
from changes.views.scopes import Scopes
from changes.views.watcher import MAX_WAIT, NextRead, read_context_of

EXPIRED = {
    Expiry.EPOCH: "This cursor belongs to another epoch: it comes from another node, or this one "
    "was restored or had its epoch rotated.",
    Expiry.RETENTION: "This cursor is older than {retention}.",
    Expiry.PAST_HEAD: "This cursor points past the head of the feed: the database went back to an "
    "older state, or the cursor was altered.",
    Expiry.HISTORY: "This cursor points to an event that the feed's history does not hold: the "
    "database went back to an older state, or the cursor was altered.",
}


POLL_SECONDS = 10
FEED_SCHEMA = "changes.views.openapi.FeedSchema"
# Ends the label of a cursor for several scopes.
SEVERAL = ".m0"
SCOPES_CHANGED = "This cursor belongs to another set of scopes."


@dataclass(slots=True)
class Query:
    params: dict[str, str]
    scope: str | None
    # For several scopes, a digest of their keys.
    scope_key: str | None
    limit: int
    # Zero unless the client asked to wait and the server supports waiting.
    wait: int = 0
    is_stream: bool = False
    # The server is reading again for a client that was waiting.
    is_woken: bool = False
    # The page is only counted, so a format need not load what it adds to the events.
    is_count_only: bool = False
    # Each value of the scope's parameter, and the scopes that are read.
    values: Sequence[str] = ()
    scopes: Scopes | None = None

    @property
    def several(self) -> tuple[str, ...] | None:
        """The scopes' keys, unless there is just one."""
        return self.scopes.keys if self.scopes and len(self.scopes.keys) != 1 else None


class DocumentedIfSpectacular(DefaultSchema):
    def __get__(self, view: Any, owner: Any) -> Any:
        usual = super().__get__(view, owner)
        if not any(it.__module__ == "drf_spectacular.openapi" for it in type(usual).__mro__):
            return usual
        # The project's own subclass stays in charge of all else.
        bases = dict.fromkeys([import_string(FEED_SCHEMA), type(usual)])
        found = type("FeedSchema", tuple(bases), {})()
        found.view = view
        return found


class FeedView(APIView):
    feed: Feed = None  # type: ignore[assignment]  # as_view() sets it
    renderer_classes = (JSONRenderer,)
    content_negotiation_class = IgnoreAccept
    schema = DocumentedIfSpectacular()
    http_method_names = ("get", "head", "options")

    cursor_param = "cursor"
    # The value of the cursor parameter that stands for the head, if the format has one.
    now: str | None = "now"
    # Further parameters, each with the one value that it takes.
    switches: ClassVar[Mapping[str, str]] = {"stream": "sse"}
    cache_control = "no-store"
    resync = "Reload every record you depend on, then resume from next_cursor"
    # Whether a reader may repeat a scope's parameter.
    takes_several_scopes = True
    # Those that `Feed.scope_for` allows this request.
    own_scopes: Scopes | None = None

    def initialize_request(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Request:
        # Force UTF-8, or a charset in Content-Type would show permission classes other parameters.
        if request.encoding:
            request.encoding = "utf-8"
        self.read_context = read_context_of(request) if request.method == "GET" else None
        return super().initialize_request(request, *args, **kwargs)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        self.own_scopes = scopes.allowed(self.feed, self, request)
        # A project's checks may look at only one value of a parameter, so ask them about each.
        for name, value in scopes.repeated(self.feed, request) if self.takes_several_scopes else ():
            with scopes.asking_only(request, name, value):
                self.check_permissions(request)
                if not self.own_scopes and (own := scopes.allowed(self.feed, self, request)):
                    own.check_allows(Scopes.of(self.feed, name, [self.scope_value(name, value)]))

    def check_throttles(self, request: Request) -> None:
        # Skip a read that is counted already: a shared read, or a waiting client's later read.
        if not (self.read_context and self.read_context.is_counted):
            super().check_throttles(request)

    def get(self, request: Request, *args: Any, **kwargs: Any) -> HttpResponse:
        query = self.parse_query(request)
        if not self.read_context:
            query.wait = 0
        query.is_woken = bool(self.read_context and self.read_context.is_reread)
        if query.is_stream and (last_id := request.META.get("HTTP_LAST_EVENT_ID")):
            query.params[self.cursor_param] = last_id
        page = self.read(query)
        response = self.as_stream(query, page) if query.is_stream else self.as_page(query, page)
        is_waiting = query.wait and not (page.events or page.has_more)
        if self.read_context and (query.is_stream or is_waiting):
            cursor = self.cursor_text(query, self.reread_cursor(query, page))
            again = self.query_string(query, cursor)
            self.read_context.next_read = NextRead(
                *(self.feed.name, query.scope_key, page.epoch, page.head),
                query_string=f"{again}&stream=sse" if query.is_stream else again,
                seconds=math.inf if query.is_stream else query.wait,
                has_more=page.has_more,
                next_cursor=self.cursor_text(query, page.cursor),
                several=query.several or (),
            )
        return response

    def reread_cursor(self, query: Query, page: Page) -> Cursor:
        """The cursor from which a waiting reader's next read starts.

        A scoped page's cursor is the feed's head, which differs from reader to reader. Starting at
        the scope's last event lets them share a read, unless retention could expire that cursor.
        """
        if not query.scope or page.has_more or page.tags is None or self.feed.retention:
            return page.cursor
        if page.tags:
            return page.cursor_after(max(page.tags))
        return self.cursor_of(query) or page.cursor

    def as_page(self, query: Query, page: Page) -> Response:
        body = self.body(query, page, self.cursor_text(query, page.cursor))
        is_private = "wait" in query.params or self.feed.scope_for
        caching = "no-store" if is_private else self.cache_control
        return Response(body, headers={"Cache-Control": caching})

    def as_stream(self, query: Query, page: Page) -> Response:
        next_cursor = self.cursor_text(query, page.cursor)
        if page.events:
            ids = [self.cursor_text(query, page.cursor_after(at)) for at, _ in page.events[:-1]]
            text = frames.events(zip([*ids, next_cursor], self.each_item(page), strict=True))
        elif query.is_woken or next_cursor != query.params.get(self.cursor_param):
            # On a re-read, the server drops this frame if the client has the cursor already.
            text = frames.checkpoint(next_cursor)
        else:
            text = frames.COMMENT
        if not self.read_context:
            # The stream ends with this page, so the client polls by reconnecting.
            text = frames.retry(0.1 if page.has_more else POLL_SECONDS) + text
        elif not query.is_woken:
            text = frames.retry(1) + text
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        # Use a DRF Response, which refers to its view, so that a server can free both at once.
        response = Response(headers={**headers, "Content-Type": frames.CONTENT_TYPE})
        response.content = text
        return response

    def parse_query(self, request: Request) -> Query:
        return self.query_of(parameters.text_of(request))

    # The methods below need no request, so webhooks and the admin can read as clients do.

    def parameter_names(self) -> tuple[str, ...]:
        return self.cursor_param, "limit", "wait", *self.switches, *self.feed.scopes

    def query_of(self, text: str) -> Query:
        lists: dict[str, list[str]] = {
            it: [] for it in self.feed.scopes if self.takes_several_scopes
        }
        given = parameters.parse_text(text, self.parameter_names(), self.cursor_param, lists)
        switches = {name for name in self.switches if name in given} - {*self.feed.scopes}
        for name in switches:
            if given[name] != self.switches[name]:
                raise parameters.invalid(f"The parameter {name} must be {self.switches[name]}.")
        names = [name for name in self.feed.scopes if name in given]
        if len(names) > 1:
            raise parameters.invalid(f"Choose one scope, not {' and '.join(names)}.")
        chosen, values = self.own_scopes, list[str]()
        for name in names:
            values = list(dict.fromkeys(lists.get(name) or [given[name]]))
            chosen = Scopes.of(self.feed, name, [self.scope_value(name, it) for it in values])
            if self.own_scopes:
                self.own_scopes.check_allows(chosen)
        wait = parameters.whole_number(given, "wait", most=MAX_WAIT, default=0)
        scope, key = (chosen.name, chosen.key) if chosen else (None, None)
        query = Query(given, scope, key, parameters.limit(given), wait, "stream" in switches)
        query.values, query.scopes = values, chosen
        return query

    def read(self, query: Query, *, extras: bool = False) -> Page:
        """Read a page. Raises the Refusal that a client would get."""
        has_moved = self._has_other_scopes(query)
        cursor = None if has_moved else self.cursor_of(query)
        from_now = not cursor and self.cursor_param in query.params
        limit = 0 if from_now else query.limit
        page = reading.read(
            self.feed,
            cursor,
            scope_key=query.scope_key if query.several is None else query.several,
            limit=limit,
            extras=extras,
            is_woken=query.is_woken,
        )
        if page.expiry or has_moved:
            resync = self.resync_body(query, self.cursor_text(query, page.cursor))
            cause = self.explain(page.expiry) if page.expiry else SCOPES_CHANGED
            raise Refusal(cause, code="cursor_expired", status=410, **resync)
        for value in () if page.events else query.values:
            self.check_scope(query.scope or "", value)
        return page

    def _has_other_scopes(self, query: Query) -> bool:
        """Whether the cursor is this feed's, and a set of scopes has changed since."""
        text = query.params.get(self.cursor_param)
        if not (self.feed.scopes and text) or text in (self.now, "snapshot"):
            return False
        label = cursors.decode(text)[1]
        is_set = query.several is not None or (query.scopes and query.scopes.may_change)
        is_own = label.partition(".k")[0] == self.label(None)
        return bool(is_set or label.endswith(SEVERAL)) and is_own and label != self._label(query)

    def _label(self, query: Query) -> str:
        return self.label(query.scope_key) + SEVERAL * (query.several is not None)

    def cursor_of(self, query: Query) -> Cursor | None:
        """The query's cursor. None if the query starts at the feed's start or at its head."""
        start = query.params.get(self.cursor_param)
        is_given = start is not None and start != self.now
        return self.parse_cursor(start, query) if start and is_given else None

    def each_item(self, page: Page) -> list[str]:
        return [self.items([event])[1:-1] for event in page.events]

    def cursor_text(self, query: Query, cursor: Cursor) -> str:
        return cursors.encode(cursor, self._label(query))

    def parse_cursor(self, text: str, query: Query) -> Cursor:
        cursor, label = (
            (cursors.SNAPSHOT, self._label(query)) if text == "snapshot" else cursors.decode(text)
        )
        if cursor.place is not None and not self.feed.snapshot:
            raise Refusal("This feed has no snapshot.", code="invalid_cursor")
        if label == self._label(query):
            return cursor
        if not self.feed.scopes or label.partition(".k")[0] != self.label(None):
            raise cursors.invalid()
        raise Refusal(
            "This cursor was issued for another scope. Send it with the scope it came from, or "
            "start the new scope without it.",
            code="cursor_scope_mismatch",
        )

    def query_string(self, query: Query, cursor: str | None) -> str:
        pairs: dict[str, Any] = {query.scope: query.values} if query.scope else {}
        if cursor:
            pairs[self.cursor_param] = cursor
        pairs["limit"] = str(query.limit)
        if "wait" in query.params:
            pairs["wait"] = query.params["wait"]
        return urlencode(pairs, doseq=True)

    def explain(self, expiry: Expiry) -> str:
        days = (self.feed.retention or timedelta()) / timedelta(days=1)
        kept = f"the feed's {days:g}-day retention" if days else "the oldest event still kept"
        return EXPIRED[expiry].format(retention=kept)

    @classmethod
    def has_standard_format(cls) -> bool:
        methods = ("payload", "items", "body", "resync_body")
        return all(getattr(cls, it) is getattr(FeedView, it) for it in methods)

    # A wire format may override the methods below.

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
        anew = f"Drop your copy, and read again from {self.cursor_param}=snapshot"
        return {"resync": anew if self.feed.snapshot else self.resync, "next_cursor": next_cursor}

    def label(self, scope_key: str | None) -> str:
        """The part of a cursor that ties it to its feed and scope."""
        feed = f".f{self.feed.scope_key('', '')[:6]}"
        return f"{feed}.k{scope_key[:16]}" if scope_key else feed

    def scope_value(self, scope: str, text: str) -> str:
        """The parameter's text as `Change.scopes` spells it."""
        return text

    def scope_text(self, scope: str, value: str) -> str | None:
        """The reverse of `scope_value`, if it can be found."""
        return value

    def check_scope(self, scope: str, text: str) -> None:
        """Called for an empty scoped page. Raise if the scope names nothing."""
