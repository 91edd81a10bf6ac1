"""Compares a copy with its source, and repairs it, while both may be changing.

The two sides are listed in a temporary SQLite file. A record with an event after the copy's
cursor is not compared: the mirror is about to write it.
"""

import random
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import orjson

from changes.client import exact_json
from changes.client.destinations.base import Checkpoint
from changes.client.errors import Conflict, Refused, Unavailable
from changes.client.mirror_loop import Mirror, reason_to_rebuild
from changes.client.pages import Expired
from changes.client.records import Cascade, Key, Record

ATTEMPTS = 3
# A rebuild that stores nothing for this long is assumed to have no worker.
STALLED_SECONDS = 5
REPAIR_BATCH = 500
REPAIR_ATTEMPTS = 200

TABLES = """
    CREATE TABLE source (type, id, data, PRIMARY KEY (type, id));
    CREATE TABLE copy (type, id, data, PRIMARY KEY (type, id));
    CREATE TABLE pending (type, id, PRIMARY KEY (type, id));
    CREATE TABLE cascades (type, field, value, PRIMARY KEY (type, field, value));
    CREATE TABLE differences (type, id, problem, PRIMARY KEY (type, id));
"""
IS_CASCADED = """EXISTS (
    SELECT * FROM (SELECT DISTINCT type, field FROM cascades) AS rule WHERE rule.type = it.type
    AND EXISTS (SELECT * FROM cascades WHERE (type, field, value)
        = (rule.type, rule.field, json_extract(it.data, '$.' || rule.field))))"""
COMPARE = """
    INSERT INTO differences SELECT * FROM (
        SELECT type, id, iif(copy.data IS NULL, 'missing', 'different')
        FROM source LEFT JOIN copy USING (type, id)
        WHERE CASE WHEN copy.data IS NULL THEN 1 WHEN copy.data = source.data THEN 0
            ELSE NOT are_equal(copy.data, source.data) END
        UNION ALL
        SELECT type, id, 'extra' FROM copy LEFT JOIN source USING (type, id)
        WHERE source.data IS NULL
    ) AS it WHERE NOT EXISTS (SELECT * FROM pending WHERE (type, id) = (it.type, it.id))"""


class Difference(NamedTuple):
    type: str
    id: str
    # What is wrong with the record in the copy.
    problem: Literal["missing", "extra", "different"]


@dataclass(frozen=True)
class Report:
    # How many records the source has.
    records: int
    differences: int
    # Records that were not compared, since the mirror has yet to get their latest events.
    pending: int
    # Why a mirror would rebuild this copy, if it would.
    rebuild_reason: str
    is_repaired: bool

    def __str__(self) -> str:
        counts = {
            "In the source": self.records,
            "Repaired" if self.is_repaired else "Differences": self.differences,
            "Not compared, since the mirror has yet to get their events": self.pending,
        }
        text = " ".join(f"{label}: {count:,}." for label, count in counts.items())
        if self.rebuild_reason:
            verb = "was rebuilt" if self.is_repaired else "is due for a rebuild"
            text += f" The copy {verb}. {self.rebuild_reason}"
        return text


def compare(
    mirror: Mirror,
    *,
    repair: bool = False,
    on_difference: Callable[[Difference], object] | None = None,
) -> Report:
    """Compare a copy with its source, and repair it if asked. Other workers may be running."""
    for _ in range(ATTEMPTS):
        stored = _finished_copy(mirror, repair)
        with closing(Comparison(mirror)) as comparison:
            try:
                reason = comparison.run(stored)
            except (Expired, Conflict):
                continue
            for difference in comparison.differences():
                if on_difference:
                    on_difference(difference)
            counts = [comparison.count(it) for it in ("source", "differences", "pending")]
            if repair and stored and not reason:
                comparison.repair(stored.build)
            elif repair:
                mirror.catch_up()
            return Report(counts[0], counts[1], counts[2], reason, repair)
    raise Unavailable("The feed or the copy began anew during each attempt to compare them.")


def _finished_copy(mirror: Mirror, repair: bool) -> Checkpoint | None:
    """The copy's checkpoint, after any rebuild has ended: a half-built copy cannot be compared."""
    last, deadline = None, 0.0
    while (stored := mirror.load()) and stored.is_rebuilding:
        if stored != last:
            last, deadline = stored, time.monotonic() + STALLED_SECONDS
        if repair:
            mirror.catch_up()
        elif time.monotonic() > deadline:
            raise Unavailable(f"{mirror.destination} is being rebuilt. Check it when that is done.")
        else:
            time.sleep(0.1)
    return stored


class Comparison:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.refused: dict[Key, str] = {}
        # The table `source` has the feed's state as of this cursor.
        self.cursor = mirror.format.start
        # An empty name gives a private temporary file, which goes even if the process is killed.
        self.scratch = sqlite3.connect("")
        self.scratch.executescript(TABLES)
        self.scratch.create_function("are_equal", 2, mirror.destination.is_equal)

    def close(self) -> None:
        self.scratch.close()

    def count(self, table: str) -> int:
        return int(self.scratch.execute(f"SELECT count(*) FROM {table}").fetchone()[0])

    def run(self, stored: Checkpoint | None) -> str:
        """List both sides and compare them. Returns why the copy needs a rebuild, if it does."""
        self._put("copy", self.mirror.destination.records())
        now = self.mirror.load()
        if (now and now.build) != (stored and stored.build):
            raise Conflict("A rebuild has begun.")
        self._read_source()
        reason = reason_to_rebuild(stored)
        if stored:
            # Read the pending events last, to cover every event that either side has seen.
            try:
                self._read_pending(stored.cursor)
            except Expired as expired:
                reason = str(expired)
        self.scratch.execute(COMPARE)
        return reason

    def differences(self) -> Iterator[Difference]:
        return map(
            Difference._make, self.scratch.execute("SELECT * FROM differences ORDER BY 1, 2")
        )

    def repair(self, build: str) -> None:
        starts = range(0, self.count("differences"), REPAIR_BATCH)
        try:
            is_done = all(self._repair_batch(start, build) for start in starts)
        except Expired:
            is_done = False
        if not is_done:
            # A rebuild is due or has begun, and will repair everything.
            self.mirror.catch_up()
        elif starts:
            self.mirror.destination.tidy()
        if self.refused:
            raise Refused(self.refused)

    def _repair_batch(self, start: int, build: str) -> bool:
        for _ in range(REPAIR_ATTEMPTS):
            stored = self.mirror.load()
            if not stored or stored.build != build or not stored.is_intact:
                return False
            # Read the source after the load, so that no record is older than its checkpoint.
            self._read_source()
            rows = self.scratch.execute(
                "SELECT type, id, data FROM differences LEFT JOIN source USING (type, id)"
                " WHERE differences.rowid > ? ORDER BY differences.rowid LIMIT ?",
                [start, REPAIR_BATCH],
            )
            records = [
                Record(type, id, data and exact_json.loads(data), not data, is_redacted=True)
                for type, id, data in rows
                if (type, id) not in self.refused
            ]
            try:
                self.mirror.destination.apply(records, stored.next())
            except Conflict:
                time.sleep(random.uniform(0, 0.05))
            except Refused as refused:
                # Mend the others first.
                self.refused |= refused.reasons
            else:
                return True
        raise Unavailable("The mirror writes too often for a repair. Pause it, and try again.")

    def _read_source(self) -> None:
        writes = self._writes(self.cursor, moves=True)
        for is_deleted, records in groupby(writes, attrgetter("is_deleted")):
            if is_deleted:
                keys = (it.key for it in records)
                self.scratch.executemany("DELETE FROM source WHERE (type, id) = (?, ?)", keys)
            else:
                self._put("source", records)
        if self.count("cascades"):
            self.scratch.execute(f"DELETE FROM source AS it WHERE {IS_CASCADED}")

    def _read_pending(self, cursor: str) -> None:
        keys = (write.key for write in self._writes(cursor))
        self.scratch.executemany("INSERT OR IGNORE INTO pending VALUES (?, ?)", keys)
        for side in ("source", "copy") if self.count("cascades") else ():
            self.scratch.execute(
                f"INSERT OR IGNORE INTO pending SELECT type, id FROM {side} AS it"
                f" WHERE {IS_CASCADED}"
            )

    def _writes(self, cursor: str, moves: bool = False) -> Iterator[Record]:
        """Yield the writes from `cursor` to the head. Cascades go to the table `cascades`."""
        self.scratch.execute("DELETE FROM cascades")
        while True:
            page = self.mirror.pages.read(cursor)
            for event in page.events:
                for write in self.mirror.format.writes_of(event):
                    if isinstance(write, Cascade):
                        self.scratch.execute("REPLACE INTO cascades VALUES (?, ?, ?)", write)
                    else:
                        yield write
            cursor = page.next_cursor
            if not page.has_more:
                break
        if moves:
            self.cursor = cursor

    def _put(self, table: str, records: Iterable[Record]) -> None:
        rows = (
            (it.type, it.id, exact_json.dumps(it.data, orjson.OPT_SORT_KEYS).decode())
            for it in records
        )
        self.scratch.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?)", rows)
