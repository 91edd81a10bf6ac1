"""Lock, validate and append: stores a batch's drafts in order, and gives events their positions.

No project's code runs here. Positions are given under the head's lock, or a reader could see a
later draft commit first and skip the earlier.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from django.db import Error, connection
from django.db.models import Min

from changes.backends import backend
from changes.backends.base import Append, Rows
from changes.capture import outbox
from changes.capture.outbox import WRITES, Batch
from changes.client.connections import Lane
from changes.feeds import Feed
from changes.log import heads
from changes.log.cursors import new_tags
from changes.log.heads import HeadState
from changes.models import Audience, Description, Rewrite, new_token
from changes.pipeline import latest
from changes.pipeline.batches import Draft
from changes.pipeline.latest import Latest
from changes.recovery import positions
from changes.utils import sql
from changes.utils.threads import DatabaseThread
from changes.utils.times import SECOND

# Between two tries, while another transaction has the head's lock.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.005, 0.1


class OutdatedDraft(sql.LostRace):
    """Something that a draft was made from has changed, so its batch must be read again."""


class Appender:
    def __init__(self, feed: Feed, head: HeadState, batch: Batch, timeout: float) -> None:
        self.feed, self.batch, self.timeout = feed, batch, timeout
        # As this appender has left it, or last read it.
        self.head, self.read_at = head, time.monotonic()
        self.waiting = deque[Draft]()
        # By `Latest.event_uid`, the places that it has given.
        self.places: dict[str, int] = {}
        self.thread: DatabaseThread | None = None
        self.jobs: list[Future[None]] = []
        self.is_interrupted = False

    def connect(self) -> None:
        """Open a second connection, to append each draft while the next is being described."""
        self.thread = DatabaseThread(f"appending {self.feed.name}", Lane.SPARE)
        self.thread.submit(lambda: connection.ensure_connection())

    def add(self, draft: Draft) -> None:
        self.waiting.append(draft)
        if self.thread:
            self.jobs.append(self.thread.submit(self._try_first))

    def finish(self) -> None:
        """Append what is left. Raises LostRace if a draft is outdated, or the head stays locked."""
        begun = [job for job in reversed(self.jobs) if not job.cancel()]
        try:
            for job in begun:
                job.result(sql.IDLE_SECONDS)
        except TimeoutError:
            raise sql.LostRace("A second connection to the database has gone silent.") from None
        while self.waiting:
            deadline, pause = time.monotonic() + self.timeout, 0.0
            while not self._append(self.waiting[0]):
                if pause and time.monotonic() > deadline:
                    raise sql.LostRace("Other processes keep the feed's head locked.")
                time.sleep(pause)
                pause = min(2 * pause + FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
                self._validate(self.waiting[0])
            self.waiting.popleft()

    def close(self) -> None:
        self.is_interrupted = True
        if self.thread:
            self.thread.end()

    def _try_first(self) -> None:
        """On the second connection. After any failure, `finish` takes over and meets its cause."""
        if self.is_interrupted:
            return
        with suppress(Error):
            if self._append(self.waiting[0]):
                self.waiting.popleft()
                return
        self.is_interrupted = True

    def _validate(self, draft: Draft) -> None:
        """Take the head's new version, if the draft is still good."""
        head = heads.read(self.feed)
        if not (head and _bears_on_drafts(head) == _bears_on_drafts(self.head)):
            raise OutdatedDraft("The feed was restored, deployed or given up meanwhile.")
        # After the head was read, so that any later change shows in its revision.
        with backend.transactions.unserialized():
            has_writes = outbox.has_all(self.batch.writes[draft.span.start : draft.span.stop])
        if not has_writes or any(
            latest.load(source, old) != {id: self._as_stored(it) for id, it in old.items() if it}
            for source, old in draft.old.items()
        ):
            raise OutdatedDraft("Another process has numbered the same records meanwhile.")
        self.head, self.read_at = head, time.monotonic()

    def _as_stored(self, it: Latest) -> Latest:
        return it._replace(place=self.places.get(it.event_uid, it.place), event_uid="")

    def _append(self, draft: Draft) -> bool:
        head, places = self.head, dict(self.places)
        it = Append(self.feed.name, head.version, self.batch, draft.span)
        self._add_events(it, draft, places)
        _add_descriptions(it, draft, places)
        _add_outbox_rows(it, draft)
        position, tag = it.events[-1][:2] if it.events else (head.position, head.tag)
        revision, extras_after = heads.new_revision(), _extras_after(head, it.events)
        it.head = (revision, position, tag, extras_after, draft.slow_seconds or head.slow_seconds)
        if not backend.log.append(it, self.timeout):
            return False
        self.places = places
        self.head = head._replace(
            revision=revision, position=position, tag=tag, extras_after=extras_after
        )
        draft.holds.log()
        return True

    def _add_events(self, it: Append, draft: Draft, places: dict[str, int]) -> None:
        if not (number := len(draft.events)):
            return
        clock = self.head.clock + round((time.monotonic() - self.read_at) * SECOND)
        above = max(self.head.position, self.head.reserved)
        committed_at = self.batch.committed_at
        allotted = positions.allot(number, above=above, clock=clock)
        texts = [write.context if write.operation in WRITES else "" for write, *_ in draft.events]
        for position, tag, context_at, (write, label, event) in zip(
            allotted,
            new_tags(number),
            _add_contexts(it, allotted, texts),
            draft.events,
            strict=True,
        ):
            xact = write.xact if write.operation in WRITES else None
            it.events.append((position, tag, committed_at(write), label, *event, xact, context_at))
            places[event.uid] = position
            for key in event.scope_keys.split():
                it.scope_entries.append((key, position))


def _add_contexts(it: Append, allotted: Sequence[int], texts: Sequence[str]) -> list[int | None]:
    """Store each run of equal contexts once. Returns each event's `context_at`."""
    found = list[int | None]()
    for text, run in groupby(texts):
        first, size = allotted[len(found)], len(list(run))
        last = allotted[len(found) + size - 1]
        found += [last if text else None] * size
        if text:
            it.contexts.append((first, last, text))
    return found


def _add_descriptions(it: Append, draft: Draft, places: dict[str, int]) -> None:
    early_places, gone, come = _early_places(it.feed), set[Any](), set[Any]()
    for source, descriptions in draft.new.items():
        name, olds = source.name, draft.old[source]
        for row_id, new in descriptions.items():
            if old := olds[row_id]:
                it.old_descriptions.append((name, row_id))
                if (place := places.get(old.event_uid, old.place)) is not None:
                    gone.update([(key, place) for key in old.scope_keys.split()])
            if new:
                if new.event_uid and new.event_uid not in places:
                    places[new.event_uid] = next(early_places)
                place = places.get(new.event_uid, new.place)
                it.descriptions.append(new.row(name, row_id, place))
                if place is not None:
                    come.update([(key, place) for key in new.scope_keys.split()])
    it.old_snapshot_entries, it.snapshot_entries = list(gone - come), list(come - gone)


def _early_places(feed: str) -> Iterator[int]:
    """For records that are older than the snapshot, and join it without an event."""
    lowest = Description.objects.filter(feed=feed, place__lt=0).aggregate(at=Min("place"))
    yield from count((lowest["at"] or 0) - 1, -1)


def _add_outbox_rows(it: Append, draft: Draft) -> None:
    holds = draft.holds
    it.holds, it.superseded, it.held_writes = holds.records, holds.superseded, holds.held_writes
    kept = {id for _, id in holds.held_writes}
    it.removed = [write.id for write in it.writes if write.id not in kept]
    for source, asked, held_by in [*((*it, 0) for it in draft.requests), *holds.requests]:
        row = (source.name, asked.link, asked.operation, asked.row_id, asked.image, held_by)
        cause = (asked.cause.xact, asked.cause.context) if asked.cause else (0, "")
        it.requests.append((*row, *cause))
    labels = {Rewrite.label_of(source.label, it.feed) for source in draft.repairs}
    it.rewrites = [(label, new_token()) for label in labels]


def _bears_on_drafts(head: HeadState) -> object:
    return head.code, head.snapshot, head.dropped_at


def _extras_after(head: HeadState, events: Rows) -> int | None:
    """See `Head.extras_after`."""
    plain = head.position if head.extras_after is None else head.extras_after
    for position, _, _, _, _, _, audience, *_ in reversed(events):
        if audience != Audience.EXTRA:
            plain = position
            break
    return None if plain == (events[-1][0] if events else head.position) else plain
