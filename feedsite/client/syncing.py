"""Keeps a folder's trust files as the directory's signed answers say."""

import logging
import re
import time
from collections.abc import Callable, Iterable
from functools import partial
from os import PathLike
from pathlib import Path

from changes.client import transport
from changes.client.errors import ClientError
from changes.client.files import exclusive_lock
from changes.client.http_pages import Fetcher, Page, fetch
from changes.client.pages import Expired
from changes.client.records import Event
from changes.client.transport import Session
from changes.client.urls import base_url, identity
from feedsite.assertion_format import plain_name
from feedsite.client.assertions import Resolver
from feedsite.client.trust_files import STATE, TrustFolder

logger = logging.getLogger(__name__)

REFRESH_SECONDS, RETRY_SECONDS = 300, 3
RESOLVE_ATTEMPTS = 3
# With its longest ending, and as a draft, it must fit in a file's name.
LONGEST_NAME = 230
# A cursor of an epoch that no node has. Its 410 gives the head without reading any event.
NO_CURSOR = "ZTAwMDAwMDAwMDAwMDAwMDAuczA"


def sync_bundles(
    url: str,
    folder: str | PathLike[str],
    names: Iterable[str],
    *,
    once: bool = False,
    issuer: str | None = None,
    on_change: Callable[[], object] | None = None,
) -> None:
    """`on_change` is called after the first round, and after each that changed a file."""
    node, wanted = base_url(url), _checked(names)
    feed = transport.URL(f"{node}/v1/changes")
    (path := Path(folder)).mkdir(parents=True, exist_ok=True)
    with exclusive_lock(path / STATE, "sync-bundles"), Session() as http:
        get = partial(fetch, http, attempts=RESOLVE_ATTEMPTS)
        sync = Sync(TrustFolder(path, identity(feed)), wanted, Fetcher(http, feed, once))
        is_first = True
        while True:
            asked_at, waits = time.monotonic(), not (is_first or sync.due)
            page = sync.read_to_head(waits)
            has_changed = sync.resolve_due(Resolver(node, issuer, get))
            if on_change and (has_changed or is_first):
                on_change()
            is_first = False
            if once and sync.due:
                raise ClientError(f"Not up to date: {', '.join(sorted(sync.due))}.")
            if once:
                return
            if sync.due:
                time.sleep(RETRY_SECONDS)
            elif waits:
                page.pause(time.monotonic() - asked_at)


class Sync:
    def __init__(self, folder: TrustFolder, names: set[str], pages: Fetcher) -> None:
        self.folder, self.names, self.pages = folder, names, pages
        # The saved cursor waits until every due name is resolved. This one reads on meanwhile.
        self.cursor = folder.cursor or NO_CURSOR
        self.due: set[str] = set()
        self.refresh_at = 0.0

    def read_to_head(self, wait: bool) -> Page:
        while True:
            try:
                page = self.pages.get("cursor", self.cursor, wait=wait)
            except Expired as expired:
                self.folder.enter_epoch_of(expired.next_cursor)
                self.cursor, self.due, wait = expired.next_cursor, set(self.names), False
                continue
            for event in page.events:
                self._note(event)
            self.cursor, wait = page.next_cursor, False
            if not page.has_more:
                return page

    def _note(self, event: Event) -> None:
        match event:
            case {"subject": {"trust_domain": str(name)}, "data": dict(data)} if name in self.names:
                self.due.add(name)
                self.folder.expect(name, data.get("binding_id"), data.get("binding_version"))
            case {"subject": {"domain": str(domain)}}:
                self.due |= {name for name in self.names if f".{name}".endswith(f".{domain}")}

    def resolve_due(self, resolver: Resolver) -> bool:
        """Returns whether a file changed."""
        if time.monotonic() >= self.refresh_at:
            self.due, self.refresh_at = set(self.names), time.monotonic() + REFRESH_SECONDS
        has_changed = False
        for name in sorted(self.due):
            try:
                has_changed |= self.folder.take(name, resolver.resolve(name))
                self.due.remove(name)
            except ClientError as error:
                logger.warning("%s keeps its files. %s", name, error)
        if not self.due:
            self.folder.cursor = self.cursor
            self.folder.save()
        return has_changed


def _checked(given: Iterable[str]) -> set[str]:
    if isinstance(given, str):
        raise ClientError("The names must be a list, not one string.")
    names = set(map(plain_name, given))
    for name in names:
        if not re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", name):
            raise ClientError(f"{name[:80]!r} is not a trust domain's name.")
        if len(name) > LONGEST_NAME:
            raise ClientError(
                f"{name[:80]!r} is over {LONGEST_NAME} characters, too long for a file."
            )
        if f"{name}.jwks" in names:
            raise ClientError(f"{name} and {name}.jwks would share a file. Use two folders.")
    return names
