"""Reads a page, and all that decides whether its cursor is good, in one statement.

Read apart, a head newer than the page would skip events, and pruning could pass a cursor that
had just been checked.
"""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from functools import cache

from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connection

from changes.conf import conf
from changes.feeds import Feed
from changes.log import backlog, numbering
from changes.log.cursors import Cursor
from changes.recovery import epochs, restoring
from changes.tracking import outbox
from changes.utils import sql

# Which events readers get, given a column serves_test_events from their epoch.
SERVED = "audience = 'public' OR (audience = 'test' AND serves_test_events)"
MAX_LIMIT = 500


class Expiry(StrEnum):
    """Why a cursor is no longer good."""

    EPOCH = "epoch"
    RETENTION = "retention"
    PAST_HEAD = "past_head"
    HISTORY = "history"


@dataclass(slots=True)
class Page:
    epoch: str
    head: int
    floor: int
    # Where the next page starts: the head, if the cursor has expired.
    position: int
    tag: int
    # Pairs of position and stored JSON, without the hidden ones.
    events: list[tuple[int, str]]
    has_more: bool = False
    expiry: Expiry | None = None
    # Whether the outbox holds committed writes.
    backlog: bool = False
    serves_test_events: bool = False

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.epoch, self.position, self.tag)


def read(feed: Feed, cursor: Cursor | None, *, scope_key: str | None = None, limit: int) -> Page:
    """Up to `limit` rows after the cursor, or after the floor. A limit of 0 finds the head.

    Raises RetryLater for a reader at the head of a feed whose backlog is stuck.
    """
    page = peek(feed, cursor, scope_key, limit)
    if page.serves_test_events and not conf.SERVE_TEST_EVENTS:
        epochs.serve_test_events(False)
        page = peek(feed, cursor, scope_key, limit)
    if not page.backlog or page.has_more:
        return page
    try:
        # Its writer may have died, or be another program. Writes since this read began can wait.
        behind, moved = numbering.number(feed, numbering.READER_PATIENCE), True
    except DatabaseError:
        behind, moved = True, False
    page = peek(feed, cursor, scope_key, limit)
    if behind and page.backlog and not page.expiry:
        if not (moved or page.events or page.has_more):
            backlog.check(feed)
        page.has_more = True
    return page


def peek(feed: Feed, cursor: Cursor | None = None, key: str | None = None, limit: int = 0) -> Page:
    """What has been numbered so far, which is not all that a reader is owed."""
    params = {
        "feed": feed.name,
        "after": cursor.position if cursor else None,
        "tag": cursor.tag if cursor else None,
        "key": key,
        # In a scope only a further entry, not the head, tells whether there is more.
        "limit": limit + 1 if key and limit else limit,
        "retention": feed.retention // timedelta(microseconds=1) if feed.retention else None,
    }
    with connection.cursor() as db:
        db.execute(_statement(connection.vendor, bool(key), bool(feed.retention)), params)
        if (row := db.fetchone()) is None:
            raise ImproperlyConfigured(f"The feed {feed.name!r} is not installed. Run migrate.")
    epoch, head, tag, floor, known, is_whole, *state, text = row
    if not is_whole:
        raise restoring.refusal()

    if cursor and (expiry := _expiry(cursor, epoch, head, floor, known)):
        return Page(epoch, head, floor, head, tag, [], False, expiry, *state)
    # Neither database promises that an aggregate keeps its input's order, and this one is cheap.
    parts = text.split("\n") if text else []
    rows = sorted(zip(map(int, parts[::3]), parts[1::3], parts[2::3], strict=True))
    has_more = len(rows) > limit if key else bool(rows) and rows[-1][0] < head
    del rows[limit:]
    position, tag = (rows[-1][0], int(rows[-1][1])) if has_more else (head, tag)
    events = [(at, payload) for at, _, payload in rows if payload]
    return Page(epoch, head, floor, position, tag, events, has_more, None, *state)


def _expiry(cursor: Cursor, epoch: str, head: int, floor: int, known: bool) -> Expiry | None:
    if cursor.epoch != epoch:
        return Expiry.EPOCH
    if cursor.position > head:
        return Expiry.PAST_HEAD
    if cursor.position < floor:
        return Expiry.RETENTION
    if not known:
        return Expiry.HISTORY
    return None


@cache
def _statement(vendor: str, scoped: bool, expiring: bool) -> str:
    events = "FROM changes_event WHERE feed = %(feed)s"
    floor = "pruned"
    if expiring:
        floor = f"""COALESCE((
            SELECT position {events} AND position <= {sql.CLOCK[vendor]} - %(retention)s
            ORDER BY position DESC LIMIT 1), pruned)"""
    window = "position > COALESCE(%(after)s, head.floor) ORDER BY position LIMIT %(limit)s"
    # Compact JSON holds no line break, so lines keep positions, tags and payloads apart.
    served = SERVED if scoped else f"({SERVED}) AND NOT scoped_only"
    item = f"position || '\n' || tag || '\n' || CASE WHEN {served} THEN payload ELSE '' END"
    items = f"SELECT {item} AS item {events} AND {window}"
    if scoped:
        # A subquery for each entry leaves the planner no join to get wrong.
        items = f"""SELECT (SELECT {item} {events} AND position = entry.position) AS item
            FROM changes_scopeentry AS entry WHERE key = %(key)s AND {window}"""
    epoch = "FROM changes_epoch WHERE feed IN ('', %(feed)s) ORDER BY id DESC LIMIT 1"
    return f"""
        SELECT (SELECT token {epoch}), head.position, head.tag, head.floor,
            EXISTS (SELECT 1 {events} AND position = %(after)s AND tag = %(tag)s)
                OR (head.pruned = %(after)s AND head.pruned_tag = %(tag)s),
            {restoring.IS_WHOLE[vendor]},
            {outbox.OLDEST} IS NOT NULL, head.serves_test_events,
            (SELECT {sql.JOIN_TEXT[vendor]}(item, '\n') FROM ({items}) AS page)
        FROM (
            SELECT position, tag, pruned, pruned_tag, {floor} AS floor,
                (SELECT serves_test_events {epoch}) AS serves_test_events
            FROM changes_head WHERE feed = %(feed)s LIMIT 1
        ) AS head"""
