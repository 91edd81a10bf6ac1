"""Keeps a SQLite file equal to the notes board, or to a snapshot feed."""

import logging
import time
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path

from feedsite.client.copies import Copy, opened
from feedsite.client.errors import ClientError
from feedsite.client.fetching import Expired, Pages, identity
from feedsite.client.state import Event
from feedsite.client.transport import parse_url, session

logger = logging.getLogger(__name__)

# By each format's cursor parameter: what stands for "from the beginning".
START = {"since": "", "cursor": "snapshot"}


def mirror(
    url: str,
    file: str | PathLike[str],
    *,
    once: bool = False,
    headers: Mapping[str, str] | None = None,
    on_page: Callable[[list[Event]], object] | None = None,
) -> None:
    """`on_page` gets each page's events, once they are stored."""
    feed = parse_url(url)
    for name in ("since", "cursor", "include"):
        feed = feed.copy_remove_param(name)
    with opened(Path(file), identity(feed)) as copy, session(headers) as http:
        param = copy.cursor_param or _format_of(Pages(http, feed.copy_set_param("limit", 1), once))
        if param == "since":
            feed = feed.copy_set_param("include", "record")
        _keep(copy, Pages(http, feed, once), param, once, on_page)


def _format_of(pages: Pages) -> str:
    return pages.get("", "").cursor_param


def _keep(
    copy: Copy,
    pages: Pages,
    param: str,
    once: bool,
    on_page: Callable[[list[Event]], object] | None,
) -> None:
    is_level = False
    while True:
        asked_at, cursor = time.monotonic(), copy.cursor or START[param]
        try:
            page = pages.get(param, cursor, wait=is_level)
        except Expired as expired:
            logger.warning("%s; reading it all again", expired)
            with copy.writing():
                copy.doubt_all()
                copy.move(param, "")
            is_level = False
            # An epoch that ends again and again must not make this a busy loop.
            time.sleep(0.5)
            continue
        if page.events or page.next_cursor != copy.cursor or not is_level:
            with copy.writing():
                for event in page.events:
                    _apply(copy, event)
                if not page.has_more:
                    copy.drop_unconfirmed()
                copy.move(param, page.next_cursor)
        if not page.has_more:
            copy.sweep()
        if on_page:
            on_page(page.events)
        if once and not page.has_more:
            return
        if is_level and not page.has_more:
            page.pause(time.monotonic() - asked_at)
        is_level = not page.has_more


def _apply(copy: Copy, event: Event) -> None:
    match event:
        case {"change": "deleted", "record": {"type": str(type), "id": str(id)}}:
            copy.drop(type, id)
        case {"change": str(), "record": {"type": str(type), "id": str(id)}, "data": data}:
            copy.put(type, id, data)
        case {"type": "note" | "withdrawal", "id": str(id), "record": None}:
            copy.drop("note", id)
            copy.drop_reports_on(id)
        case {"type": "report" | "erasure", "id": str(id), "record": None}:
            copy.drop("report", id)
        case {"type": "note" | "report" | "erasure" as type, "id": str(id), "record": dict(record)}:
            # No event tells of a label's erasure, so a copy must not hold one.
            data = {name: value for name, value in record.items() if name != "author"}
            if type == "erasure":
                # As a deletion, so that it is swept up like one.
                copy.drop("report", id)
            copy.put("note" if type == "note" else "report", id, data)
        case _:
            raise ClientError(f"The event {event['id']!r} has no record, so it cannot be mirrored.")
