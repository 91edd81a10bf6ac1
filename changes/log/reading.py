"""Reads a page, and all that decides whether its cursor is valid, in one statement.

With separate reads, a head newer than the page would skip events, and pruning could pass a cursor
that had just been checked.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum
from itertools import compress

import orjson
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError

from changes.backends import backend, page_query
from changes.conf import conf
from changes.errors import RetryLater, being_restored
from changes.feeds import Feed
from changes.log import backlog, due_work, numbering
from changes.log.cursors import SNAPSHOT, Cursor
from changes.models import Event, Head, Snapshot
from changes.pipeline import deploys
from changes.recovery import epochs
from changes.utils.chunks import fitting

MAX_LIMIT = 500
# The most bytes of stored events in a page. It leaves room within 2 MB for what a view adds.
PAGE_BYTES = 1_900_000
# How long a reader waits for the retries of held records that it has started.
RETRY_SECONDS = 0.2
MICROSECOND = timedelta(microseconds=1)

# A scope's key, the keys of several, or None for the whole feed.
ScopeKey = str | tuple[str, ...] | None


class Expiry(StrEnum):
    """Why a cursor is no longer good."""

    EPOCH = "epoch"
    RETENTION = "retention"
    PAST_HEAD = "past_head"
    HISTORY = "history"


@dataclass(slots=True)
class Page:
    # The cursor of the head.
    end: Cursor
    floor: int
    # Where the next page starts: the head, if the cursor has expired.
    cursor: Cursor
    # Whether the outbox holds committed writes.
    backlog: bool
    # See `changes.log.due_work`.
    needs_attention: bool
    serves_test_events: bool
    # Pairs of position and stored JSON, without the hidden ones. In a snapshot, of place and JSON.
    events: list[tuple[int, str]] = field(default_factory=list)
    has_more: bool = False
    expiry: Expiry | None = None
    # Each event's tag, by position. None for a page of a snapshot.
    tags: dict[int, int] | None = None

    @property
    def epoch(self) -> str:
        return self.end.epoch

    @property
    def head(self) -> int:
        return self.end.position

    def cursor_after(self, position: int) -> Cursor:
        """The cursor for a reader who stops at one of the page's events."""
        if self.tags is None:
            return self.cursor._replace(place=position)
        return Cursor(self.epoch, position, self.tags[position])

    def keep(self, count: int) -> None:
        """End the page after `count` events, which must be at least one."""
        if count < len(self.events):
            del self.events[count:]
            self.cursor, self.has_more = self.cursor_after(self.events[-1][0]), True


def read(
    feed: Feed,
    cursor: Cursor | None,
    *,
    scope_key: ScopeKey = None,
    limit: int,
    extras: bool = False,
    is_woken: bool = False,
) -> Page:
    """Up to `limit` rows after the cursor, or after the floor. A limit of 0 finds the head.

    Raises RetryLater for a reader at the head of a feed whose backlog is stuck.
    """
    page = peek(feed, cursor, scope_key, limit, extras)
    if page.serves_test_events and not conf.SERVE_TEST_EVENTS:
        epochs.serve_test_events(False)
        page = peek(feed, cursor, scope_key, limit, extras)
    if page.needs_attention and not page.has_more and due_work.start(feed, RETRY_SECONDS):
        page = peek(feed, cursor, scope_key, limit, extras)
    if not page.backlog or page.has_more:
        return page
    if is_woken and page.events:
        # A woken reader has its events, so answer without numbering later writes.
        page.has_more = True
        return page
    try:
        # Writes that have committed since this read began can wait.
        behind, moved = numbering.number(feed, numbering.READER_TIMEOUT), True
    except DatabaseError:
        behind, moved = True, False
    page = peek(feed, cursor, scope_key, limit, extras)
    if behind and page.backlog and not page.expiry:
        if not (moved or page.events or page.has_more):
            backlog.check(feed)
        page.has_more = True
    return page


def catch_up(feed: Feed) -> Page:
    """Read the feed's head, after numbering a batch if there is a backlog and the head is free."""
    page = peek(feed)
    if page.needs_attention:
        due_work.start(feed)
    if not page.backlog:
        return page
    numbering.try_number(feed, numbering.READER_TIMEOUT)
    return peek(feed)


def peek(
    feed: Feed,
    cursor: Cursor | None = None,
    key: ScopeKey = None,
    limit: int = 0,
    extras: bool = False,
    largest: int = 0,
) -> Page:
    """Read a page of the events numbered so far, leaving any backlog in the outbox.

    The database sends only the size of an event that is over `largest` bytes, by default its share
    of a page. The page is then read again, with as many events as fit.
    """
    given = cursor
    place = cursor.place if cursor else None
    in_snapshot, cursor = place is not None, None if cursor == SNAPSHOT else cursor
    # In a scope or a snapshot, read one extra row to tell whether there is more.
    scopes = 2 if isinstance(key, tuple) else int(bool(key))
    looks_ahead = bool(scopes or in_snapshot)
    arguments = page_query.Arguments(
        feed=feed.name,
        after=cursor.position if cursor else None,
        tag=cursor.tag if cursor else None,
        place=place,
        key=None if isinstance(key, tuple) else key,
        keys=orjson.dumps(key).decode() if isinstance(key, tuple) else None,
        limit=limit + looks_ahead if limit else 0,
        largest=largest or PAGE_BYTES // max(limit, 1),
        code=deploys.code_of(feed).whole,
        retention=feed.retention // MICROSECOND if feed.retention else None,
    )
    kind = page_query.PageKind(bool(feed.retention), scopes, in_snapshot, extras)
    if not (rows := backend.log.page(arguments, kind)):
        raise ImproperlyConfigured(f"The feed {feed.name!r} is not installed. Run migrate.")
    epoch, head, tag, last, floor, known, is_whole, snapshot, *state, places, tags, text = rows[0]
    if not is_whole:
        raise being_restored()

    page = Page(end := Cursor(epoch, head, tag), floor, end, *state)
    if cursor and (expiry := _expiry(cursor, epoch, head, floor, known)):
        page.expiry = expiry
        return page
    if in_snapshot and snapshot != Snapshot.WHOLE:
        raise RetryLater("The feed's snapshot is not ready. manage.py migrate makes it.", seconds=5)
    places, tags, payloads = _columns(places, tags, text)
    if in_snapshot and page_query.MISSING in payloads:
        raise DatabaseError(f"An event in the snapshot of {feed.name} was deleted by hand.")
    if text and "#" in text and any(it.startswith("#") for it in payloads[:limit]):
        sizes = [int(it[1:]) if it.startswith("#") else len(it.encode()) for it in payloads[:limit]]
        count = fitting(sizes, PAGE_BYTES)
        return peek(feed, given, key, count, extras, max(sizes[:count]))
    page.has_more = len(places) > limit if looks_ahead else bool(places) and places[-1] < last
    del places[limit:]
    page.events = list(compress(zip(places, payloads, strict=False), payloads))
    if in_snapshot:
        # After the snapshot, the reader goes on with the events since its first page.
        start = cursor or page.cursor
        page.cursor = start._replace(place=places[-1] if page.has_more else None)
        page.has_more |= start.position < head
        return page
    page.tags = dict(zip(places, tags, strict=False))
    if page.has_more or (places and not scopes):
        page.cursor = page.cursor_after(places[-1])
    elif cursor and not scopes:
        page.cursor = cursor
    return page


def _columns(
    places_text: str | None, tags_text: str, text: str | None
) -> tuple[list[int], list[int], list[str]]:
    """The rows' positions or places, their tags, and their payloads, which are empty if hidden."""
    if not places_text:
        return [], [], []
    # Parsing as JSON is three times as fast as int() on each number.
    places, tags = orjson.loads(f"[[{places_text}],[{tags_text}]]")
    # SQLite may aggregate a single empty text to null.
    payloads = (text or "").split("\n")
    # Neither database promises that an aggregate keeps its input's order.
    if places != sorted(places):
        order = sorted(range(len(places)), key=places.__getitem__)
        return sorted(places), [tags[n] for n in order], [payloads[n] for n in order]
    return places, tags, payloads


def oldest(feed: Feed) -> Cursor:
    """The cursor before the oldest event that is served."""
    page = peek(feed)
    # Look for the event first and then the head, so that pruning in between cannot hide the tag.
    tag = Event.objects.filter(feed=feed.name, position=page.floor).values_list("tag").first()
    tag = tag or Head.objects.values_list("pruned_tag").get(feed=feed.name)
    return Cursor(page.epoch, page.floor, *tag)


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
