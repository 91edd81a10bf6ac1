"""Where each feed stands, and where a client's cursor stands in it. Every count is bounded."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl

import orjson
from django.db.models import QuerySet

from changes import cursors, pages, positions, sql
from changes.feeds import Feed, registry
from changes.models import Audience, Event, ScopeEntry
from changes.positions import SECOND

HOUR = 3600 * SECOND
MOST_COUNTED = 10_000


def time_of(position: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=position)


def count(rows: QuerySet[Any]) -> int:
    return rows.values("position")[:MOST_COUNTED].count()


@dataclass
class FeedStatus:
    feed: Feed
    head: int
    newest: Event | None
    oldest: Event | None
    backlog: int
    is_ahead: bool


def feed_status(feed: Feed) -> FeedStatus:
    events = Event.objects.filter(feed=feed.name)
    # Counted first, since reading a page numbers what it finds.
    backlog = count(events.filter(position=None))
    page = pages.read(feed, None, limit=0)
    served = events.filter(position__gt=page.floor).order_by("position")
    ahead = positions.is_ahead(page.head, sql.clock())
    return FeedStatus(feed, page.head, served.last(), served.first(), backlog, ahead)


def hourly_activity(feed: Feed) -> list[tuple[datetime, int]]:
    """Events numbered in each of the last 24 hours."""
    now = sql.clock() // HOUR * HOUR
    hours = []
    for start in range(now - 23 * HOUR, now + 1, HOUR):
        events = Event.objects.filter(feed=feed.name, position__gte=start).order_by("position")
        hours.append(
            (
                time_of(start),
                count(events.filter(position__lt=start + HOUR) if start < now else events),
            )
        )
    return hours


def recent_public(feed: Feed, most: int) -> list[dict[str, Any]]:
    """The latest events as clients see them, from no more rows than one page reads."""
    floor = pages.read(feed, None, limit=0).floor
    events = Event.objects.filter(feed=feed.name, position__gt=floor).order_by("-position")
    rows = events.values_list("audience", "position", "payload")[: pages.MAX_LIMIT]
    public = [(at or 0, payload) for audience, at, payload in rows if audience == Audience.PUBLIC]
    return list(orjson.loads(feed.view(feed=feed).items(public[:most])))


@dataclass
class CursorStatus:
    feed: Feed
    cursor: cursors.Cursor
    is_scoped: bool
    # Why it gets 410; empty while it is good.
    expired: str = ""
    behind: int = 0
    next_event: Event | None = None


def cursor_status(text: str) -> CursorStatus:
    """Takes a cursor, or a URL that holds one."""
    text = text.strip().strip("\"'")
    if "?" in text:
        query = dict(parse_qsl(text.partition("?")[2]))
        text = next(filter(None, (query.get(f.view.cursor_param) for f in registry.values())), "")
    cursor, label = cursors.decode(text)
    feed_label, _, key_start = label.partition(".k")
    views = [feed.view(feed=feed) for feed in registry.values()]
    view = next((view for view in views if view.label(None) == feed_label), None)
    if view is None or not re.fullmatch("([0-9a-f]{16})?", key_start):
        raise cursors.invalid()

    status = CursorStatus(view.feed, cursor, is_scoped=bool(key_start))
    if expiry := pages.read(view.feed, cursor, limit=0).expiry:
        status.expired = view.explain(expiry)
        return status
    events = Event.objects.filter(feed=view.feed.name)
    keys = (key_start.ljust(32, "0"), key_start.ljust(32, "f"))
    rows: QuerySet[Any] = ScopeEntry.objects.filter(key__range=keys) if key_start else events
    unread = rows.filter(position__gt=cursor.position).order_by(
        *["key"] * bool(key_start), "position"
    )
    status.behind = count(unread)
    if first := unread.first():
        status.next_event = events.filter(position=first.position).first()
    return status
