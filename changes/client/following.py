import logging
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

from changes.client.errors import ResyncNeeded
from changes.client.fetching import RESYNC_SECONDS, Fetcher, Page
from changes.client.pages import Expired
from changes.client.records import Event
from changes.client.state import State, opened
from changes.client.transport import Session
from changes.client.urls import URL, identity, parse_url

logger = logging.getLogger(__name__)


def follow(
    url: str,
    *,
    state: str | PathLike[str] | None = None,
    once: bool = False,
    on_resync: Callable[[], object] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Generator[Event, None, None]:
    """Yield each event at least once, in order. It counts as handled when you ask for the next."""
    feed = parse_url(url)
    with opened(Path(state) if state else None, identity(feed)) as place, Session(headers) as http:
        pages = Fetcher(http, feed, once)
        yield from _hand_over(place.owed, place)
        while True:
            asked_at = time.monotonic()
            try:
                # A first answer comes at once, so that a checkpoint is saved at once.
                waiting = bool(place.cursor_param) and not once
                page = pages.get(place.cursor_param, place.cursor, wait=waiting)
            except Expired as expired:
                _recover(expired, pages, place, feed, on_resync)
                continue
            if not place.cursor and page.cursor_param == "cursor":
                _begin(page, place, feed, on_resync)
            yield from _deliver(page, place, feed)
            if not page.has_more:
                if once:
                    return
                if waiting:
                    page.pause(time.monotonic() - asked_at)


def _begin(page: Page, place: State, feed: URL, on_resync: Callable[[], object] | None) -> None:
    """Save the first page's events in the state: no cursor could fetch them again later."""
    if on_resync:
        # Older events have expired, so a first start must reload everything too.
        on_resync()
    # Events expire oldest first, so none is lost while one that was handled is still served.
    elif place.cursor_param and not any(map(place.has_seen, page.events)):
        raise ResyncNeeded("An earlier run stopped in its first page, which may have expired.")
    if feed.param("cursor") in (None, "snapshot"):
        place.cursor_param, place.cursor, place.owed = "cursor", page.next_cursor, page.events
        place.save()


def _deliver(page: Page, place: State, feed: URL) -> Generator[Event, None, None]:
    if not place.cursor_param:
        place.cursor_param, place.cursor = page.cursor_param, feed.param(page.cursor_param) or ""
    yield from _hand_over(page.events, place, page.next_cursor)


def _hand_over(
    events: list[Event], place: State, next_cursor: str = ""
) -> Generator[Event, None, None]:
    try:
        for event in events:
            if not place.has_seen(event):
                yield dict(event)
            place.remember(event)
            if time.monotonic() - place.saved_at > 1:
                place.save()
        place.cursor, place.owed = next_cursor or place.cursor, []
    finally:
        place.save()


def _recover(
    expired: Expired,
    pages: Fetcher,
    place: State,
    feed: URL,
    on_resync: Callable[[], object] | None,
) -> None:
    if expired.replayable or place.cursor_param == "since":
        logger.warning("%s; replaying", expired)
        # If it expires again meanwhile, the old cursor brings us back here.
        with suppress(Expired):
            _rewind(pages, place)
    elif feed.param("cursor") == "snapshot":
        logger.warning("%s; reading the snapshot again", expired)
        # As on a first start. The snapshot repeats events that were handled, so none is skipped.
        place.cursor_param, place.cursor, place.seen = "", "", {}
        time.sleep(RESYNC_SECONDS)
    elif on_resync:
        logger.warning("%s; resyncing", expired)
        on_resync()
        place.cursor_param, place.cursor = "cursor", expired.next_cursor
    else:
        raise ResyncNeeded(str(expired))
    place.save()


def _rewind(pages: Fetcher, place: State) -> None:
    """Go back to where this history and the one that was followed part."""
    cursor, resume, handled = "", "", list[Event]()
    while True:
        page = pages.get("since", cursor)
        if shared := [n for n, event in enumerate(page.events, 1) if place.is_landmark(event)]:
            resume, handled = cursor, page.events[: shared[-1]]
        if not page.has_more:
            break
        cursor = page.next_cursor
    for event in handled:
        place.remember(event)
    place.cursor_param, place.cursor = "since", resume
