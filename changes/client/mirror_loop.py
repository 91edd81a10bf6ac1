"""The one algorithm that keeps a copy equal to a feed, whatever the destination."""

import logging
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from changes.client.destinations.base import Checkpoint, Destination, has
from changes.client.errors import ClientError, Conflict, Refused
from changes.client.pages import Expired, Page, Pages
from changes.client.records import SNAPSHOT_FEED, Cascade, Event, Format, Key, Record

logger = logging.getLogger(__name__)

# The longest random pause after a conflict. Without it, two workers could clash for ever.
LONGEST_PAUSE = 0.5
# How long a page that was read ahead may be used.
AHEAD_SECONDS = 1


@dataclass(frozen=True)
class Progress:
    """The result of one `Mirror.step`."""

    # The events that the step stored.
    events: list[Event]
    # The destination's cursor. Empty if it has none, and a snapshot cursor early in a rebuild.
    cursor: str
    has_more: bool
    is_rebuilding: bool
    # Why this step began a rebuild, if it did.
    rebuild_reason: str = ""


class Refusals(Protocol):
    """Keeps the records that a destination refuses, so that a mirror can go on without them."""

    def add(self, refused: Refused, events: Sequence[Event]) -> None:
        """Called before the page with these events is stored without the refused records."""

    def remove(self, keys: Collection[Key]) -> None:
        """Called once these records have been stored or deleted."""


class Ahead(NamedTuple):
    cursor: str
    outcome: Page | Exception
    until: float


class Mirror:
    """Copies a feed to a destination, a page at a time. The destination has all lasting state."""

    def __init__(
        self,
        pages: Pages,
        destination: Destination,
        format: Format = SNAPSHOT_FEED,
        refusals: Refusals | None = None,
    ) -> None:
        self.pages, self.destination, self.format = pages, destination, format
        self.refusals = refusals
        # Both are cached only from one step to the next, while there are more pages.
        self._checkpoint: Checkpoint | None = None
        self._ahead: Ahead | None = None

    def step(self) -> Progress:
        """Store the next page. After any error, it can be called again."""
        known, self._checkpoint = self._checkpoint, None
        try:
            return self._step(known or self.load())
        except Conflict as conflict:
            logger.info("%s: %s", self.destination, conflict)
            time.sleep(random.uniform(0, LONGEST_PAUSE))
            now = self.load()
            return Progress([], now.cursor if now else "", True, not now or now.is_rebuilding)

    def catch_up(self) -> Progress:
        while (progress := self.step()).has_more:
            pass
        return progress

    def rebuild(self) -> None:
        """Begin a new copy, even over another feed's. Any worker's next steps will fill it."""
        self._checkpoint = self._ahead = None
        self._begin()

    def put(self, read: Callable[[], Iterable[Record]]) -> bool:
        """Store the present states that `read` gives. False if it must be tried again."""
        self._checkpoint = None
        if not (stored := self.load()) or reason_to_rebuild(stored):
            return False
        # Read after the load, so that no record is older than the checkpoint.
        records = {it.key: it for it in read()}
        try:
            self._write(records, Page([], stored.cursor, False), stored.next())
        except Conflict:
            return False
        return True

    def load(self) -> Checkpoint | None:
        stored, source = self.destination.load(), self.pages.source
        if stored and stored.source != source:
            raise ClientError(
                f"{self.destination} mirrors {stored.source!r}, not {source!r}."
                " Use another destination, or restart a subscription to replace that copy."
            )
        return stored

    def _step(self, stored: Checkpoint | None) -> Progress:
        reason = reason_to_rebuild(stored)
        if stored and not reason:
            try:
                page = self._read(stored.cursor)
            except Expired as expired:
                reason = str(expired)
        if reason or not stored:
            if stored and stored.cursor:
                logger.warning("%s: %s; reading it all again", self.destination, reason.rstrip("."))
            # Each read of a first page begins another snapshot, so begin a new copy for it.
            page = self._read(self.format.start)
            stored = self._begin()
        if page.events or page.next_cursor != stored.cursor:
            stored = stored.next(cursor=page.next_cursor)
            self._write(self._records(page.events), page, stored)
        if page.has_more:
            self._checkpoint = stored
        else:
            if stored.is_rebuilding:
                stored = self._finish(stored)
            self.destination.tidy()
        return Progress(page.events, stored.cursor, page.has_more, stored.is_rebuilding, reason)

    def _begin(self) -> Checkpoint:
        source, build = self.pages.source, secrets.token_hex(6)
        checkpoint = Checkpoint(source, self.format.cursor_param, build=build, is_rebuilding=True)
        self.destination.begin_rebuild(checkpoint)
        return checkpoint

    def _finish(self, stored: Checkpoint) -> Checkpoint:
        dropped = set[Key]()
        while True:
            try:
                self.destination.finish_rebuild(finished := stored.next(is_rebuilding=False))
            except Refused as refused:
                # A user's constraint refuses a record only now, when it reaches the real table.
                if not self.refusals or dropped.issuperset(refused.reasons):
                    raise
                self.refusals.add(refused, [])
                dropped.update(refused.reasons)
                deletions = [Record(*key, is_deleted=True) for key in refused.reasons]
                self.destination.apply(deletions, stored := stored.next())
            else:
                return finished

    def _read(self, cursor: str) -> Page:
        ahead, self._ahead = self._ahead, None
        if not (ahead and ahead.cursor == cursor and time.monotonic() < ahead.until):
            return self.pages.read(cursor)
        if isinstance(ahead.outcome, Exception):
            raise ahead.outcome
        return ahead.outcome

    def _write(self, records: dict[Key, Record], page: Page, checkpoint: Checkpoint) -> None:
        while True:
            try:
                self._apply(list(records.values()), page, checkpoint)
                break
            except Refused as refused:
                if not (left_out := refused.reasons.keys() & records.keys()):
                    raise
                if self.refusals:
                    self.refusals.add(refused, page.events)
                # Skip refused records that later events rewrite, so a fix at the source works.
                elif not (page.has_more and self._are_written_again(left_out, page)):
                    raise
                records = {key: it for key, it in records.items() if key not in left_out}
        if self.refusals:
            self.refusals.remove(records)

    def _apply(self, records: list[Record], page: Page, checkpoint: Checkpoint) -> None:
        if not (page.has_more and self.destination.allows_threads):
            return self.destination.apply(records, checkpoint)
        # Read the next page in this thread, which may own a database connection.
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(self.destination.apply, records, checkpoint)
            outcome: Page | Exception
            try:
                outcome = self.pages.read(page.next_cursor)
            except Exception as error:
                outcome = error
        self._ahead = Ahead(page.next_cursor, outcome, time.monotonic() + AHEAD_SECONDS)
        return writing.result()

    def _records(self, events: Iterable[Event]) -> dict[Key, Record]:
        """The last state of each record that the events change."""
        records: dict[Key, Record] = {}
        cascades: dict[tuple[str, str], set[str]] = defaultdict(set)
        for event in events:
            for write in self.format.writes_of(event):
                if isinstance(write, Cascade):
                    cascades[write.type, write.field].add(write.value)
                elif (earlier := records.pop(key := write[:2], None)) and earlier.is_redacted:
                    records[key] = write._replace(is_redacted=True)
                else:
                    records[key] = write
        for (type, field), values in cascades.items():
            new = [it for it in records.values() if it.type == type and has(it.data, field, values)]
            ids = [*self.destination.find(type, field, values), *(it.id for it in new)]
            records |= {(type, id): Record(type, id, is_deleted=True) for id in ids}
        return records

    def _are_written_again(self, keys: set[Key], page: Page) -> bool:
        waiting = set(keys)
        while waiting and page.has_more:
            try:
                page = self._read(page.next_cursor)
            except Expired:
                return False
            writes = (it for event in page.events for it in self.format.writes_of(event))
            waiting -= {it.key for it in writes if isinstance(it, Record)}
        return not waiting


def reason_to_rebuild(stored: Checkpoint | None) -> str:
    if not stored:
        return "The destination has no cursor."
    if not stored.is_intact:
        return "It was emptied, restored or changed by another program."
    return "" if stored.cursor else "A rebuild was begun."
