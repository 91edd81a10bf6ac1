"""Holds the writes of a record that cannot be described, so that other records go on.

A held write stays in the outbox, where `held_by` keeps it out of the queue.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import F, Min, OuterRef, Subquery

from changes.capture import outbox
from changes.capture.outbox import Batch, Operation, Request
from changes.feeds import Feed, Source
from changes.models import Cause, Head, HeldRecord
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.timeouts import NotTried, TooSlow
from changes.utils.among import AmongIntegers
from changes.utils.ids import digest
from changes.utils.text import printable
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# How long a record's own write must have raised before readers are told.
GIVE_UP_AFTER = 60 * SECOND
# A retry comes after a quarter of the time that its record has been held, but no sooner than this.
SHORTEST_DELAY = SECOND
# After delaying its feed so often, a slow record's later writes wait for a retry.
MOST_TIMEOUTS = 3
# In an epoch's reason, between the record and its error.
UNDESCRIBED = " could not be described: "
# Those that a `HoldChanges.records` row has, as `HOLD_COLUMNS` names them.
FIELDS = ("id", "source", "row_id", "cause", "error", "since", "raised_at", "retry_at", "timeouts")

Key = tuple[str, str]


def id_of(source: Source, row_id: str) -> int:
    """A digest, since a row id may be too long for an index."""
    return int(digest(source.feed.name, source.name, row_id, size=7), 16) + 1


def schedule(feed: str) -> None:
    """Note in the feed's head when its next retry is due. The caller has locked the head."""
    records = HeldRecord.objects.filter(feed=OuterRef("feed")).values("feed")
    first = Subquery(records.annotate(first=Min("retry_at")).values("first"))
    Head.objects.filter(feed=feed).update(retry_at=first)


def name_some(records: Sequence[HeldRecord], count: int = 0) -> str:
    others = (count or len(records)) - 1
    return f"{records[0]}{f' and {others} more' if others else ''}"


@dataclass
class HoldChanges:
    """What one draft does to held records. The lists of rows are those of an `Append`."""

    records: list[tuple[Any, ...]] = field(default_factory=list)
    superseded: list[tuple[int, int]] = field(default_factory=list)
    held_writes: list[tuple[int, int]] = field(default_factory=list)
    # Each after its source, and before the id of the record that holds it.
    requests: list[tuple[Source, Request, int]] = field(default_factory=list)
    # The records that are held for the first time, with why.
    new: list[tuple[HeldRecord, BaseException]] = field(default_factory=list)

    # Whether some held writes will now never give an event.
    drops_writes: bool = False

    def log(self) -> None:
        for first, error in self.new[:1]:
            message = "The feed %s holds %s, which could not be described."
            logger.error(message, first.feed, name_some([first], len(self.new)), exc_info=error)


class Holds:
    """Follows one batch, write by write."""

    def __init__(self, feed: Feed, now: int, batch: Batch) -> None:
        self.feed, self.now, self.is_retry = feed, now, batch.retried is not None
        self.records = {(it.source, it.row_id): it for it in batch.retried or ()}
        # The records whose next write in this batch would come after a held one.
        self.blocked = set[Key]()
        # The last error of each record that has failed in this batch, and not succeeded since.
        self.failed: dict[Key, BaseException] = {}
        self._begin_draft()
        # Storing a record that has no writes left deletes it.
        with_writes = {write.held_by for write in batch.writes} if self.is_retry else ()
        self.touched.update(key for key, it in self.records.items() if it.pk not in with_writes)

    def _begin_draft(self) -> None:
        self.touched, self.new, self.given_up = set[Key](), list[Key](), dict[Key, Source]()
        self.kept = defaultdict[Key, list[LoadedWrite]](list)
        # A record's held writes with an outbox id below this are no longer needed.
        self.superseded: dict[Key, int] = {}
        self.drops_writes = False

    def look_up(self, writes: Sequence[LoadedWrite]) -> None:
        """Find out which of these writes' records were held before the batch."""
        ids = {id_of(it.source, it.row_id) for it in writes if _key(it) not in self.records}
        if ids and not self.is_retry:
            for record in HeldRecord.objects.filter(AmongIntegers(F("pk"), tuple(ids))):
                self.records[key := (record.source, record.row_id)] = record
                self.blocked.add(key)

    def is_held(self, write: LoadedWrite) -> bool:
        return _key(write) in self.blocked

    def may_overtake(self, write: LoadedWrite, *, calls_function: bool) -> bool:
        """On a snapshot feed a later write says all that a held one would, so it may go first."""
        record = self.records[_key(write)]
        is_slow = (
            record.cause != Cause.RAISED if self.is_retry else record.timeouts >= MOST_TIMEOUTS
        )
        return self.feed.snapshot and not (is_slow and calls_function)

    def wait(self, write: LoadedWrite) -> None:
        self.kept[key := _key(write)].append(write)
        self.touched.add(key)
        if self.feed.snapshot and not self.is_retry:
            self.records[key].retry_at = self.now

    def succeed(self, write: LoadedWrite) -> None:
        if not (record := self.records.get(key := _key(write))):
            return
        self.touched.add(key)
        record.since, record.raised_at = self.now, None
        if self.feed.snapshot:
            self.drops_writes |= key in self.blocked or self._follows_unread(write, record)
            record.given_up_through, record.timeouts = None, 0
            self.blocked.discard(key)
            self.failed.pop(key, None)
            self._supersede(write)

    def give_up(self, write: LoadedWrite) -> None:
        """The record has left the snapshot. A request to compare it replaces its held writes."""
        self.records[key := _key(write)].given_up_through = write.write.id
        self.touched.add(key)
        self.given_up[key], self.drops_writes = write.source, True
        self._supersede(write)

    def fail(self, write: LoadedWrite, error: BaseException) -> bool:
        """Returns False if the write is to be dropped, since an epoch has been started for it."""
        if not (record := self.records.get(key := _key(write))):
            record = HeldRecord(id_of(write.source, write.row_id), self.feed.name, key[0], key[1])
            record.cause, record.since, record.timeouts = Cause.RAISED, self.now, 0
            self.records[key] = record
            self.new.append(key)
        self.touched.add(key)
        if record.given_up_through and not self.feed.snapshot:
            if not (self.is_retry and write.rows[-1][1].id <= record.given_up_through):
                record.given_up_through = None
            elif record.cause == Cause.SLOW or not isinstance(error, TooSlow):
                record.since, record.raised_at = self.now, None
                return False
        self._note(record, write, error)
        if record.given_up_through and self.feed.snapshot:
            self._supersede(write)
        self.failed[key] = error
        self.blocked.add(key)
        self.kept[key].append(write)
        return True

    def failed_records(self) -> list[HeldRecord]:
        return [self.records[key] for key in self.failed]

    def take_changes(self, done: int) -> HoldChanges:
        """Those since the last call. The draft finishes the batch's writes below `done`."""
        changes, ids = HoldChanges(), {key: self.records[key].pk for key in self.touched}
        for record in map(self.records.__getitem__, self.touched):
            changes.records.append(
                (*(getattr(record, it) for it in FIELDS), record.given_up_through)
            )
        changes.superseded = [(ids[key], id) for key, id in self.superseded.items()]
        for key, writes in self.kept.items():
            rows = [row for it in writes for index, row in it.rows if index < done]
            changes.held_writes += [(ids[key], row.id) for row in rows if not row.link]
            # A related row's write may be other records' too, so a request is held in its place.
            if any(row.link for row in rows):
                asked = {operation for it in writes for operation in it.requests_for_rows(done)}
                operation = Operation.RELATED if asked == {Operation.RELATED} else Operation.UPDATE
                request = Request(operation, key[1], cause=writes[0].cause)
                changes.requests.append((writes[0].source, request, ids[key]))
        for key, source in self.given_up.items():
            changes.requests.append((source, Request(Operation.COMPARE, key[1]), ids[key]))
        changes.new = [(self.records[it], self.failed[it]) for it in self.new if it in self.failed]
        changes.drops_writes = self.drops_writes
        self._begin_draft()
        return changes

    def _note(self, record: HeldRecord, write: LoadedWrite, error: BaseException) -> None:
        """Store why it failed, and when it is to be retried."""
        record.error, record.since = printable(repr(error))[:300], min(record.since, self.now)
        if not isinstance(error, TooSlow):
            record.cause, record.timeouts = Cause.RAISED, 0
            if write.is_own:
                record.raised_at = min(record.raised_at or self.now, self.now)
        elif isinstance(error, NotTried):
            record.cause, record.raised_at = Cause.NOT_TRIED, None
            # Their retries go by this, newest first.
            record.since += write.index
        else:
            was_first_try = self.is_retry and record.cause == Cause.NOT_TRIED
            record.cause, record.raised_at = Cause.NOT_QUICK if was_first_try else Cause.SLOW, None
            record.timeouts += not self.is_retry
        record.retry_at = self._next_retry(record)

    def _next_retry(self, record: HeldRecord) -> int:
        if record.cause in (Cause.NOT_TRIED, Cause.NOT_QUICK):
            return self.now
        delay = min(max((self.now - record.since) // 4, SHORTEST_DELAY), HeldRecord.LONGEST_DELAY)
        until_overdue = (record.raised_at or 0) + GIVE_UP_AFTER - self.now
        return self.now + (min(delay, until_overdue) if until_overdue > 0 else delay)

    def _follows_unread(self, write: LoadedWrite, record: HeldRecord) -> bool:
        """A slow record's retry may read only its newest write."""
        if not self.is_retry or record.cause == Cause.RAISED or _key(write) in self.superseded:
            return False
        return any(it.id < write.rows[0][1].id for it in outbox.held(self.feed.name, record.pk, 1))

    def _supersede(self, write: LoadedWrite) -> None:
        self.kept.pop(key := _key(write), None)
        self.superseded[key] = min(row.id for _, row in write.rows)


def _key(write: LoadedWrite) -> Key:
    return write.source.name, write.row_id
