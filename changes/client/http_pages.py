"""Fetches pages of either format, and tries again after a failure that may pass."""

import logging
import random
import time
from dataclasses import dataclass
from typing import Any

from changes.client import pages
from changes.client.errors import ClientError
from changes.client.pages import Expired
from changes.client.state import are_events
from changes.client.transport import (
    TIMEOUT_SECONDS,
    HTTPError,
    Response,
    Session,
    error_text,
    retry_after,
)
from changes.client.urls import URL

logger = logging.getLogger(__name__)

WAIT_SECONDS = 50
POLL_SECONDS = 10
# The least time between caught-up requests, to keep within each format's rate limit.
PACE_SECONDS = {"since": 0.12, "cursor": 1.05}
ATTEMPTS_WHEN_ONCE = 7
# A pause after a resync, so that epochs that end again and again do not cause a busy loop.
RESYNC_SECONDS = 0.5
LONGEST_BACKOFF = 30
LONGEST_PAUSE = 24 * 3600


@dataclass
class Page(pages.Page):
    """A page, with the details that only an HTTP answer has."""

    cursor_param: str
    poll_after: float | None

    def pause(self, took: float) -> None:
        """Sleep before the next request, after one that asked to wait and reached the head."""
        if self.events or took > 1:
            time.sleep(max(self.poll_after or 0, PACE_SECONDS[self.cursor_param] - took))
        else:
            # An immediate empty answer: the node does not support waiting, or is shutting down.
            time.sleep(POLL_SECONDS if self.poll_after is None else max(self.poll_after, 1))


class Fetcher:
    def __init__(self, http: Session, url: URL, once: bool) -> None:
        self.http, self.attempts = http, ATTEMPTS_WHEN_ONCE if once else None
        self.url = url.with_params(wait=None, limit=url.param("limit") or "500")
        if url.param("stream") == "sse":
            self.url = self.url.with_params(stream=None)
        self.wait: str | None = url.param("wait") or str(WAIT_SECONDS)

    def get(self, cursor_param: str, cursor: str, *, wait: bool = False) -> Page:
        # Use the caller's URL, not next_url, so that the caller's headers go to no other host.
        url = self.url.with_params(**{cursor_param: cursor or None}) if cursor_param else self.url
        if wait and self.wait:
            waiting = url.with_params(wait=self.wait)
            response = fetch(self.http, waiting, self.attempts, WAIT_SECONDS)
            if response.status_code != 400:
                return _parse(response)
            # This node does not know the parameter `wait`.
            self.wait = None
        return _parse(fetch(self.http, url, self.attempts))


def fetch(http: Session, url: URL, attempts: int | None, held: int = 0) -> Response:
    failures = 0
    while True:
        try:
            response = http.get(url, timeout=TIMEOUT_SECONDS + held)
        except HTTPError as error:
            problem, asked = f"Cannot reach {url.host}: {error}", None
            failures += 1
        else:
            is_cut = _is_cut_short(response)
            if not is_cut and response.status_code not in (408, 429) and response.status_code < 500:
                return response
            problem = "An answer was cut short" if is_cut else error_text(response)
            asked = retry_after(response.headers.get("Retry-After", ""))
            failures += response.status_code != 429 or asked is None
        if attempts and failures >= attempts:
            raise ClientError(problem)
        back_off(problem, failures, min(asked or 0, LONGEST_PAUSE))


def back_off(problem: str, failures: int, at_least: float = 0) -> None:
    # Jittered, so that followers do not all return at once.
    backoff = min(2 ** min(failures, 10) / 4, LONGEST_BACKOFF) * random.uniform(0.75, 1)
    pause = max(at_least, backoff)
    logger.warning("%s; trying again in %.1f s", problem.rstrip("."), pause)
    time.sleep(pause)


def _is_cut_short(response: Response) -> bool:
    """Whether the JSON is truncated. Without Content-Length, a cut answer has no other sign."""
    if "Content-Length" in response.headers:
        return False
    if response.status_code not in (200, 410) or response.content.lstrip()[:1] not in b"{":
        return False
    try:
        response.json()
    except ValueError:
        return True
    return False


def _parse(response: Response) -> Page:
    try:
        body: Any = response.json()
    except ValueError:
        body = None
    match response.status_code, body:
        case 410, {"next_cursor": str(cursor)}:
            # Only the notes format sends replay_url, and only that format keeps its whole history.
            raise Expired(error_text(response), cursor, replayable="replay_url" in body)
        case 200, {"next_cursor": str(cursor), "has_more": bool(more)} if cursor:
            param, events = (
                ("since", body["items"]) if "items" in body else ("cursor", body.get("events"))
            )
            if are_events(events):
                pause = body.get("poll_after_seconds")
                usable = isinstance(pause, int | float) and 0 <= pause <= LONGEST_PAUSE
                return Page(events, cursor, more, param, pause if usable else None)
    if response.status_code == 200:
        raise ClientError(f"{response.url.path} is not a feed. Try /changes or /v1/changes.")
    raise ClientError(error_text(response))
