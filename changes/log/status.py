"""The state of each feed, for status pages. Every count is bounded."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from changes.backends import backend
from changes.capture import noticed
from changes.client import exact_json
from changes.feeds import Feed
from changes.log import noticing, outages, reading
from changes.log.cursors import MAX_POSITION
from changes.models import Audience, Event, Head, HeldRecord, OutboxRow, Rewrite, ScopeEntry
from changes.pipeline import deploys
from changes.recovery import positions
from changes.utils import sql
from changes.utils.times import HOUR, time_of

MOST_COUNTED = 10_000


def count(rows: QuerySet[Any]) -> int:
    return rows.values(rows.model._meta.pk_fields[0].name)[:MOST_COUNTED].count()


def backlog_of(feed: Feed) -> int:
    with backend.transactions.unserialized():
        return count(OutboxRow.objects.filter(feed=feed.name, held_by=0))


def held_in(feed: Feed) -> int:
    return count(HeldRecord.objects.filter(feed=feed.name))


def repairs_of(feed: Feed) -> list[Rewrite]:
    """The feed's repairs that are requested or under way."""
    notes = Rewrite.objects.order_by("label")
    return [it for it in notes if any(it.covers(s.label, feed.name) for s in feed.sources)]


def served(with_tests: bool) -> list[str]:
    """The audiences whose events every reader gets."""
    return [Audience.PUBLIC, *[Audience.TEST] * with_tests]


def unread(
    feed: str, key: UUID | str | None, after: int, audiences: Sequence[str]
) -> QuerySet[Event]:
    """The events that a reader of a feed, or of the scope with that key, has yet to get."""
    events = Event.objects.filter(feed=feed, audience__in=audiences).order_by("position")
    if not key:
        return events.filter(position__gt=after, scoped_only=False)
    entries = ScopeEntry.objects.filter(key=key, position__gt=after).order_by("position")
    return events.filter(position__in=entries.values("position")[:MOST_COUNTED])


def event_types() -> list[str]:
    """The event types in the log, found with one index probe for each."""
    types = Event.objects.order_by("type").values_list("type")
    found = [""]
    while following := types.filter(type__gt=found[-1]).first():
        found += following
    return found[1:]


@dataclass
class FeedStatus:
    feed: Feed
    epoch: str
    head: int
    newest: Event | None
    oldest: Event | None
    backlog: int
    is_ahead: bool
    held: int
    outages: list[outages.Outage]
    repairs: list[Rewrite]
    # Why this process may not number the feed, if its code is outdated.
    outdated: str | None
    advice: list[noticing.Advice]


def feed_status(feed: Feed) -> FeedStatus:
    events = Event.objects.filter(feed=feed.name)
    page = reading.catch_up(feed)
    kept = events.filter(position__gt=page.floor).order_by("position")
    oldest = unread(feed.name, None, page.floor, served(page.serves_test_events)).first()
    noticed.load()
    ahead = positions.is_ahead(page.head, sql.clock())
    return FeedStatus(
        *(feed, page.epoch, page.head, kept.last(), oldest, backlog_of(feed), ahead),
        held=held_in(feed),
        outages=outages.outages_of(feed),
        repairs=repairs_of(feed),
        outdated=deploys.why_outdated(Head.objects.get(feed=feed.name), feed),
        advice=list(noticing.advice(feed)),
    )


def hourly_activity(feed: Feed) -> list[tuple[datetime, int]]:
    """Events numbered in each of the last 24 hours."""
    now = sql.clock() // HOUR * HOUR
    starts = range(now - 23 * HOUR, now + 1, HOUR)
    # One statement, since the status page asks this of every feed.
    one = f"""(SELECT count(*) FROM (SELECT 1 FROM changes_event WHERE feed = %s
        AND position >= %s AND position < %s ORDER BY position LIMIT {MOST_COUNTED}) AS events)"""
    spans = [(feed.name, it, it + HOUR if it < now else MAX_POSITION) for it in starts]
    [counts] = sql.run(f"SELECT {', '.join([one] * len(spans))}", list(chain(*spans)))
    return list(zip(map(time_of, starts), counts, strict=True))


def recent_public(feed: Feed, most: int) -> list[dict[str, Any]]:
    """The latest events as clients see them."""
    events = unread(feed.name, None, reading.catch_up(feed).floor, [Audience.PUBLIC]).reverse()
    rows = list(events.values_list("position", "payload")[:most])
    return list(exact_json.loads(feed.view(feed=feed).items(rows)))
