"""Holds the writes of a record that cannot be described, so that other records go on.

A held write stays in the outbox, under a ticket that no batch reads.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from changes.capture import outbox
from changes.capture.outbox import Operation, Request
from changes.feeds import Feed, Source
from changes.models import HeldRecord
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.timeouts import TooSlow
from changes.utils import sql
from changes.utils.ids import digest
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# How long a record is held before readers are told.
GIVE_UP_AFTER = 60 * SECOND
# A retry comes after a quarter of the time that its record has been held, within these bounds.
SHORTEST_DELAY, LONGEST_DELAY = SECOND, 300 * SECOND
# After holding up its feed so often, a slow record's later writes wait for a retry.
MOST_TIMEOUTS = 3

Key = tuple[str, str]


class Verdict(Enum):
    """What becomes of a write that has failed."""

    HOLD = auto()
    # It is held, and a snapshot's readers lose the record meanwhile.
    DELETE = auto()
    # An epoch has told readers to resync for it.
    DROP = auto()


def id_of(source: Source, row_id: str) -> int:
    """A digest, since a row id may be too long for an index."""
    return int(digest(source.feed.name, source.name, row_id, size=7), 16) + 1


def stored(feed: Feed, writes: Sequence[LoadedWrite]) -> list[HeldRecord]:
    """The holds on these writes' records."""
    any_held = "SELECT 1 FROM changes_heldrecord WHERE feed = %s LIMIT 1"
    if not (writes and sql.run(any_held, [feed.name])):
        return []
    ids = ",".join({str(id_of(write.source, write.row_id)) for write in writes})
    return list(HeldRecord.objects.raw(f"SELECT * FROM changes_heldrecord WHERE id IN ({ids})"))


def is_overdue(record: HeldRecord, now: int) -> bool:
    return not record.given_up_through and now - record.since >= GIVE_UP_AFTER


def schedule(feed: str) -> None:
    """Note in the feed's head when its next retry is due. The caller has locked the head."""
    sql.run(
        """UPDATE changes_head SET retry_at = (
            SELECT min(retry_at) FROM changes_heldrecord WHERE feed = %(feed)s
        ) WHERE feed = %(feed)s""",
        {"feed": feed},
    )


class Holds:
    """Follows one batch, write by write, and then stores what it did to held records."""

    def __init__(
        self,
        feed: Feed,
        records: Iterable[HeldRecord],
        now: int,
        *,
        is_retry: bool = False,
        may_give_up: bool = False,
    ) -> None:
        self.feed, self.now, self.is_retry, self.may_give_up = feed, now, is_retry, may_give_up
        self.records = {(record.source, record.row_id): record for record in records}
        # The records whose next write in this batch would come after a held one.
        self.blocked = set() if is_retry else set(self.records)
        # The batch's own writes that are held.
        self.kept = defaultdict[Key, list[LoadedWrite]](list)
        # Held writes with an outbox id below this are no longer needed.
        self.superseded: dict[Key, int] = {}
        self.failed: dict[Key, BaseException] = {}
        self.new: list[Key] = []

    def must_wait(self, write: LoadedWrite) -> bool:
        """On a snapshot feed a later write says all that an earlier would, so it may go first."""
        if not self.blocked or (key := _key(write)) not in self.blocked:
            return False
        return not self.feed.snapshot or self.records[key].timeouts >= MOST_TIMEOUTS

    def wait(self, write: LoadedWrite) -> None:
        self.kept[key := _key(write)].append(write)
        if self.feed.snapshot:
            self.records[key].retry_at = self.now

    def succeed(self, write: LoadedWrite) -> None:
        if not (self.records and (record := self.records.get(key := _key(write)))):
            return
        record.since = self.now
        if self.feed.snapshot:
            record.given_up_through, record.timeouts = None, 0
            self.blocked.discard(key)
            self.failed.pop(key, None)
            self._supersede(write)

    def fail(self, write: LoadedWrite, error: BaseException) -> Verdict:
        if not (record := self.records.get(key := _key(write))):
            self.records[key] = record = HeldRecord(
                id_of(write.source, write.row_id), self.feed.name, key[0], key[1]
            )
            record.since, record.timeouts = self.now, 0
            self.new.append(key)
        if not self.feed.snapshot and record.given_up_through:
            if self.is_retry and max(row.id for _, row in write.writes) <= record.given_up_through:
                record.since = self.now
                return Verdict.DROP
            record.given_up_through = None
        record.error, record.since = ascii(error)[:300], min(record.since, self.now)
        timeouts = max(1, record.timeouts + (not self.is_retry))
        record.timeouts = timeouts if isinstance(error, TooSlow) else 0
        is_due = self.feed.snapshot and self.may_give_up and is_overdue(record, self.now)
        if is_due:
            record.given_up_through = write.write.id
        if record.given_up_through:
            self._supersede(write)
        record.retry_at = self._next_retry(record)
        self.failed[key] = error
        self.blocked.add(key)
        self.kept[key].append(write)
        return Verdict.DELETE if is_due else Verdict.HOLD

    def overdue(self) -> list[HeldRecord]:
        """Those that have just failed again, and whose readers are still to be told."""
        return [it for key in self.failed if is_overdue(it := self.records[key], self.now)]

    def kept_ids(self) -> set[int]:
        """The outbox rows that must stay. A related row's write is replaced by a request."""
        held = [row for writes in self.kept.values() for it in writes for _, row in it.writes]
        return {row.id for row in held if not row.link}

    def save(self, done: int) -> None:
        """Call it after the finished writes have left the outbox. `done` is `Result.done`."""
        if not self.records:
            return
        ids = {key: record.pk for key, record in self.records.items()}
        outbox.drop_held(self.feed.name, [(ids[key], id) for key, id in self.superseded.items()])
        moves = []
        for key, writes in self.kept.items():
            rows = [row for it in writes for index, row in it.writes if index < done]
            moves += [(ids[key], row.id) for row in rows if not row.link and row.ticket >= 0]
            if any(row.link for row in rows):
                asked = {
                    op for it in writes for op in it.follow_ups(was_described=False, done=done)
                }
                operation = Operation.RELATED if asked == {Operation.RELATED} else Operation.UPDATE
                outbox.request(writes[0].source, [Request(operation, key[1])], ids[key])
        outbox.hold(moves)
        HeldRecord.objects.bulk_create(
            self.records.values(),
            update_conflicts=True,
            unique_fields=["id"],
            update_fields=["error", "since", "retry_at", "timeouts", "given_up_through"],
        )
        sql.run(
            f"""DELETE FROM changes_heldrecord WHERE id IN ({",".join(map(str, ids.values()))})
            AND NOT EXISTS (SELECT 1 FROM changes_outbox
                WHERE feed = changes_heldrecord.feed AND ticket = -changes_heldrecord.id)"""
        )
        schedule(self.feed.name)
        if new := [key for key in self.new if key in self.failed]:
            records = name_some([self.records[key] for key in new])
            message = "The feed %s holds %s, which could not be described."
            logger.error(message, self.feed.name, records, exc_info=self.failed[new[0]])

    def _supersede(self, write: LoadedWrite) -> None:
        self.kept.pop(key := _key(write), None)
        self.superseded[key] = min(row.id for _, row in write.writes)

    def _next_retry(self, record: HeldRecord) -> int:
        delay = min(max((self.now - record.since) // 4, SHORTEST_DELAY), LONGEST_DELAY)
        until_overdue = record.since + GIVE_UP_AFTER - self.now
        return self.now + (min(delay, until_overdue) if until_overdue > 0 else delay)


def name_some(records: Sequence[HeldRecord], count: int = 0) -> str:
    others = (count or len(records)) - 1
    return f"{records[0]}{f' and {others} more' if others else ''}"


def _key(write: LoadedWrite) -> Key:
    return write.source.name, write.row_id
