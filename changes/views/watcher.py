"""Wakes waiting readers, from one watcher per process.

The watcher polls the heads, and numbers any backlog that it finds. NOTIFY would serialize writers'
commits, LISTEN fails silently under a transaction pooler, and SQLite has neither.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from django.db import connection
from django.http import HttpRequest

from changes.backends import page_query
from changes.feeds import registry
from changes.log import reading
from changes.utils import sql
from changes.utils.futures import wake

logger = logging.getLogger(__name__)

MAX_WAIT = 50
SCAN_SECONDS, LEAST_SECONDS = 0.025, 0.005
# After news, more is likely: for this long, scans come every `LEAST_SECONDS`.
BUSY_SECONDS = 0.1
SCAN_ROWS = 5000
# A server that supports waiting puts a ReadContext under this key of the ASGI scope.
READ_CONTEXT = "changes.read_context"

# A feed's name, and a scope's key or None for the whole feed.
Part = tuple[str, str | None]


@dataclass(frozen=True, slots=True)
class NextRead:
    """What a waiting request reads next: where its last page ended, and the query to run."""

    feed: str
    scope_key: str | None
    epoch: str
    # The head when the page was read.
    head: int
    query_string: str
    # How long a long poll may wait. Infinite for a stream.
    seconds: float
    has_more: bool = False
    # The reader's own cursor, which may be ahead of the one in `query_string`.
    next_cursor: str = ""
    # If `scope_key` stands for several scopes, their keys.
    several: tuple[str, ...] = ()

    @property
    def parts(self) -> list[Part]:
        return [(self.feed, key) for key in (self.scope_key, *self.several)]


@dataclass(slots=True)
class ReadContext:
    """The server tells the view what kind of read this is. The view sets `next_read` to wait."""

    # The server is reading again for a client that was waiting.
    is_reread: bool = False
    # The request has been counted against its rate limit already.
    is_counted: bool = False
    next_read: NextRead | None = None


def read_context_of(request: HttpRequest) -> ReadContext | None:
    context: ReadContext | None = getattr(request, "scope", {}).get(READ_CONTEXT)
    return context


@dataclass
class ScanResult:
    epochs: dict[str, str] = field(default_factory=dict)
    # How far each feed was scanned, and the newest visible position in each scope.
    scanned: dict[str, int] = field(default_factory=dict)
    latest: dict[Part, int] = field(default_factory=dict)


class Watcher:
    """Wakes waiting readers. All but `scan` runs on the event loop, so nothing needs a lock."""

    def __init__(self) -> None:
        self.waiters: dict[Part, dict[asyncio.Future[None], NextRead]] = defaultdict(dict)
        self.new_waiters: dict[asyncio.Future[None], NextRead] = {}
        self.task: asyncio.Task[None] | None = None
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="watcher")
        self.scan_requested = asyncio.Event()

    @contextmanager
    def watch(self, next_read: NextRead) -> Iterator[asyncio.Future[None]]:
        """A future that is done when the reader should read again."""
        parts, woken = next_read.parts, asyncio.get_running_loop().create_future()
        self.new_waiters[woken] = next_read
        for part in parts:
            self.waiters[part][woken] = next_read
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self.run())
        try:
            yield woken
        finally:
            self.new_waiters.pop(woken, None)
            for part in parts:
                del self.waiters[part][woken]
                if not self.waiters[part]:
                    del self.waiters[part]

    def count(self, next_read: NextRead) -> int:
        """How many readers wait on the same scope."""
        return len(self.waiters.get((next_read.feed, next_read.scope_key), ()))

    def scan_soon(self) -> None:
        """Bring the next scan forward, because this process has written something."""
        self.scan_requested.set()

    def wake_all(self) -> None:
        for waiters in self.waiters.values():
            wake(waiters)

    async def run(self) -> None:
        # Make a new asyncio.Event: each belongs to one loop, and a project's tests may use several.
        last, self.scan_requested, busy_until = ScanResult(), asyncio.Event(), 0.0
        while self.waiters:
            new_waiters, self.new_waiters = self.new_waiters, {}
            self.scan_requested.clear()
            # Scan from each new waiter's head, since events may have come after its page was read.
            starts = dict(last.scanned)
            for next_read in new_waiters.values():
                starts[next_read.feed] = min(
                    next_read.head, starts.get(next_read.feed, next_read.head)
                )
            try:
                news = await asyncio.get_running_loop().run_in_executor(self.thread, scan, starts)
            except Exception as error:
                logger.warning("Cannot watch the feeds: %s", error)
                self.wake_all()
                last = ScanResult()
            else:
                self.deliver(news, new_waiters, last)
                last = news
            if last.latest:
                busy_until = time.monotonic() + BUSY_SECONDS
            await asyncio.sleep(LEAST_SECONDS)
            if time.monotonic() < busy_until:
                continue
            with suppress(TimeoutError):
                await asyncio.wait_for(self.scan_requested.wait(), SCAN_SECONDS - LEAST_SECONDS)

    def deliver(
        self, news: ScanResult, new_waiters: dict[asyncio.Future[None], NextRead], last: ScanResult
    ) -> None:
        if rotated := {feed for feed, epoch in last.epochs.items() if news.epochs[feed] != epoch}:
            for (feed, _), waiters in self.waiters.items():
                wake(waiters if feed in rotated else ())
        wake(
            w
            for w, next_read in new_waiters.items()
            if next_read.epoch != news.epochs[next_read.feed]
        )
        for scope, position in news.latest.items():
            waiters = self.waiters.get(scope, {})
            wake(woken for woken, next_read in waiters.items() if next_read.head < position)


def scan(starts: dict[str, int]) -> ScanResult:
    # Close only after an error. By Django's default CONN_MAX_AGE, every scan would reconnect.
    if connection.errors_occurred:
        connection.close()
    news = ScanResult()
    for feed, start in starts.items():
        page = reading.catch_up(registry[feed])
        news.epochs[feed], news.scanned[feed] = page.epoch, page.head
        if page.head <= start:
            continue
        for position, served, scoped_only, keys in sql.run(
            f"SELECT position, {page_query.SERVED} OR {page_query.EXTRA}, scoped_only, scope_keys"
            " FROM changes_event, (SELECT %s AS serves_test_events) AS epoch"
            " WHERE feed = %s AND position > %s ORDER BY position LIMIT %s",
            [page.serves_test_events, feed, start, SCAN_ROWS],
        ):
            news.scanned[feed] = position
            scopes = keys.split() if scoped_only else [None, *keys.split()]
            news.latest.update({(feed, key): position for key in scopes if served})
    return news
