import logging
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

from changes.client.errors import ResyncNeeded
from changes.client.http_pages import RESYNC_SECONDS, Fetcher, Page
from changes.client.pages import Expired
from changes.client.records import Event
from changes.client.state import State, digest_of, opened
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
    """Yield each event at least once, in order. Asking for the next marks an event as handled."""
    feed = parse_url(url)
    with opened(Path(state) if state else None, identity(feed)) as saved, Session(headers) as http:
        yield from _follow(Fetcher(http, feed, once), saved, feed, once, on_resync)


def _follow(
    pages: Fetcher, state: State, feed: URL, once: bool, on_resync: Callable[[], object] | None
) -> Generator[Event, None, None]:
    yield from _yield_unseen(state.unhandled, state)
    while True:
        asked_at = time.monotonic()
        try:
            # Do not wait on the first request, so that a checkpoint is saved at once.
            waiting = bool(state.cursor_param) and not once
            page = pages.get(state.cursor_param, state.cursor, wait=waiting)
        except Expired as expired:
            _recover(expired, pages, state, feed, on_resync)
            continue
        if not state.cursor and page.cursor_param == "cursor":
            _begin(page, state, feed, on_resync)
        yield from _deliver(page, state, feed)
        if not page.has_more:
            if once:
                return
            if waiting:
                page.pause(time.monotonic() - asked_at)


def _begin(page: Page, state: State, feed: URL, on_resync: Callable[[], object] | None) -> None:
    """Save the first page's events in the state: no cursor could fetch them again later."""
    if on_resync:
        # Older events have expired, so a first start must reload everything too.
        on_resync()
    # Events expire oldest first, so nothing was lost if the page still has a handled event.
    elif state.cursor_param and state.seen.keys().isdisjoint(map(digest_of, page.events)):
        raise ResyncNeeded("An earlier run stopped in its first page, which may have expired.")
    if feed.param("cursor") in (None, "snapshot"):
        state.cursor_param, state.cursor, state.unhandled = "cursor", page.next_cursor, page.events
        state.save()


def _deliver(page: Page, state: State, feed: URL) -> Generator[Event, None, None]:
    if not state.cursor_param:
        state.cursor_param, state.cursor = page.cursor_param, feed.param(page.cursor_param) or ""
    yield from _yield_unseen(page.events, state, page.next_cursor)


def _yield_unseen(
    events: list[Event], state: State, next_cursor: str = ""
) -> Generator[Event, None, None]:
    try:
        for event in events:
            if (digest := digest_of(event)) not in state.seen:
                yield dict(event)
            state.remember(digest, event)
            if time.monotonic() - state.saved_at > 1:
                state.save()
        state.cursor, state.unhandled = next_cursor or state.cursor, []
    finally:
        state.save()


def _recover(
    expired: Expired,
    pages: Fetcher,
    state: State,
    feed: URL,
    on_resync: Callable[[], object] | None,
) -> None:
    if expired.replayable or state.cursor_param == "since":
        logger.warning("%s; replaying", expired)
        # If a cursor expires during the rewind, the old cursor stays, and recovery runs again.
        with suppress(Expired):
            _rewind(pages, state)
    elif feed.param("cursor") == "snapshot":
        logger.warning("%s; reading the snapshot again", expired)
        # Start afresh. Clear `seen`, or the snapshot's repeats of events would be skipped.
        state.cursor_param, state.cursor, state.seen = "", "", {}
        time.sleep(RESYNC_SECONDS)
    elif on_resync:
        logger.warning("%s; resyncing", expired)
        on_resync()
        state.cursor_param, state.cursor = "cursor", expired.next_cursor
    else:
        raise ResyncNeeded(str(expired))
    state.save()


def _rewind(pages: Fetcher, state: State) -> None:
    """Move the cursor back to where the feed's history diverges from the one that was followed."""
    cursor, resume, handled = "", "", list[Event]()
    while True:
        page = pages.get("since", cursor)
        if shared := [n for n, event in enumerate(page.events, 1) if state.has_seen_up_to(event)]:
            resume, handled = cursor, page.events[: shared[-1]]
        if not page.has_more:
            break
        cursor = page.next_cursor
    for event in handled:
        state.remember(digest_of(event), event)
    state.cursor_param, state.cursor = "since", resume
