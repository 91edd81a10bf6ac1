"""Keeps and checks a copy of a feed that is read over HTTP."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

from changes.client.comparison import Difference, Report, compare
from changes.client.destinations import Target, open_destination
from changes.client.errors import ClientError, Unavailable
from changes.client.http_pages import ATTEMPTS_WHEN_ONCE, RESYNC_SECONDS, Fetcher, Page, back_off
from changes.client.mirror_loop import Mirror
from changes.client.records import SNAPSHOT_FEED, Event, Format
from changes.client.transport import Session
from changes.client.urls import identity, parse_url

T = TypeVar("T")


class HttpPages:
    def __init__(self, fetcher: Fetcher, source: str, cursor_param: str) -> None:
        self.fetcher, self.source, self.cursor_param = fetcher, source, cursor_param
        # The head's cursor, once it is reached. A request from this cursor waits for new events.
        self.wait_at: str | None = None
        self.waited: tuple[Page, float] | None = None

    def read(self, cursor: str) -> Page:
        asked_at, waits = time.monotonic(), cursor == self.wait_at
        page = self.fetcher.get(self.cursor_param, cursor, wait=waits)
        self.waited = (page, asked_at) if waits else None
        return page

    def pause_at(self, cursor: str) -> None:
        if self.waited:
            page, asked_at = self.waited
            page.pause(time.monotonic() - asked_at)
        self.wait_at = cursor


def mirror(
    url: str,
    destination: Target,
    *,
    once: bool = False,
    headers: Mapping[str, str] | None = None,
    on_page: Callable[[list[Event]], object] | None = None,
    formats: Sequence[Format] = (SNAPSHOT_FEED,),
) -> None:
    """Keep a copy of the feed at `url`. `on_page` gets each page's events once they are stored."""
    with _opened(url, destination, once, headers, formats) as (copy, pages):
        for step in count():
            progress = _with_retries(copy.step, once)
            if on_page:
                on_page(progress.events)
            if not progress.has_more:
                if once:
                    return
                pages.pause_at(progress.cursor)
            elif progress.rebuild_reason and step:
                time.sleep(RESYNC_SECONDS)


def check(
    url: str,
    destination: Target,
    *,
    repair: bool = False,
    headers: Mapping[str, str] | None = None,
    on_difference: Callable[[Difference], object] | None = None,
    formats: Sequence[Format] = (SNAPSHOT_FEED,),
) -> Report:
    with _opened(url, destination, True, headers, formats) as (copy, _):
        return compare(copy, repair=repair, on_difference=on_difference)


@contextmanager
def _opened(
    url: str,
    target: Target,
    once: bool,
    headers: Mapping[str, str] | None,
    formats: Sequence[Format],
) -> Iterator[tuple[Mirror, HttpPages]]:
    feed = parse_url(url).with_params(since=None, cursor=None, include=None)
    source = identity(feed)
    with open_destination(target) as destination, Session(headers) as http:
        if stored := _with_retries(destination.load, once):
            param = stored.cursor_param
        else:
            param = Fetcher(http, feed.with_params(limit="1"), once).get("", "").cursor_param
        if not (format := next((it for it in formats if it.cursor_param == param), None)):
            raise ClientError(f"{source} is not a snapshot feed. Try `feedsite mirror`.")
        pages = HttpPages(Fetcher(http, feed.with_params(**format.params), once), source, param)
        yield Mirror(pages, destination, format), pages


def _with_retries(action: Callable[[], T], once: bool) -> T:
    """Tries again for as long as the destination is unavailable."""
    failures = 0
    while True:
        try:
            return action()
        except Unavailable as error:
            failures += 1
            if once and failures >= ATTEMPTS_WHEN_ONCE:
                raise
            back_off(str(error), failures)
