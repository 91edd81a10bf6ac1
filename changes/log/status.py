"""Where each feed stands. Every count is bounded."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson
from django.db.models import QuerySet

from changes.feeds import Feed
from changes.log import positions, reading
from changes.log.positions import SECOND
from changes.models import Audience, Event
from changes.utils import sql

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
    page = reading.read(feed, None, limit=0)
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
    floor = reading.read(feed, None, limit=0).floor
    events = Event.objects.filter(feed=feed.name, position__gt=floor).order_by("-position")
    rows = events.values_list("audience", "position", "payload")[: reading.MAX_LIMIT]
    public = [(at or 0, payload) for audience, at, payload in rows if audience == Audience.PUBLIC]
    return list(orjson.loads(feed.view(feed=feed).items(public[:most])))
