"""The queue between writers and numbering."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import F, QuerySet, Value

from changes.backends import backend
from changes.context import current_text
from changes.feeds import Source
from changes.models import HeldRecord, OutboxRow
from changes.utils import sql
from changes.utils.among import AmongIntegers
from changes.utils.chunks import chunks
from changes.utils.times import time_of

BATCH_BYTES = 4 * 1024 * 1024
COLUMNS = (
    "feed, source, link, operation, row_key, old_image, new_image, stamp, unsure, described,"
    " xact, written"
)


class Operation(StrEnum):
    INSERT = "insert"
    UPDATE = "update"
    DELETE = "delete"
    # SQLite only: a row that a REPLACE would have removed. It stayed.
    CONFLICT = "conflict"
    # Announce the stored record if it differs from its latest description.
    COMPARE = "compare"
    # Announce the stored record if it has no event.
    BASELINE = "baseline"
    # Give the stored record a latest description, without an event.
    FILL = "fill"
    # One of the stored record's related rows has changed.
    RELATED = "related"
    # Go on through the records that a related row is part of. See `changes.pipeline.fan_out`.
    FAN_OUT = "fanout"
    # If the record is still held, take it out of the snapshot until it can be described.
    GIVE_UP = "giveup"


CHANGES = {"insert": "created", "update": "updated", "delete": "deleted"}
# These stand for a project's writes. The others are the engine's own requests.
WRITES = frozenset([*CHANGES, Operation.RELATED.value, Operation.FAN_OUT.value])
OPERATIONS = {change: operation for operation, change in CHANGES.items()}


class Write(NamedTuple):
    """An `OutboxRow`."""

    id: int
    source: str
    link: str
    operation: str
    row_key: str
    # Bytes, since SQLite may hold text that is not UTF-8.
    old_image: str | bytes
    new_image: str | bytes
    schema_hash: str
    unsure: bool
    described: str
    written: int
    # The same for one transaction's writes. Zero if it is not known.
    ticket: int
    # The id of its `HeldRecord`. Zero if it is not held.
    held_by: int
    xact: int
    context: str

    @property
    def time(self) -> datetime:
        return time_of(self.written)

    @property
    def size(self) -> int:
        return len(self.old_image) + len(self.new_image) + len(self.described) + len(self.context)


# A write, after its index in the batch.
Indexed = tuple[int, Write]


@dataclass(frozen=True)
class Batch:
    """Writes that are to be described from one snapshot, in this order."""

    writes: list[Write]
    # More writes may be waiting.
    is_cut: bool
    # For a retry, the held records that the writes belong to.
    retried: Sequence[HeldRecord] | None = field(default=None, kw_only=True)
    # By ticket, for the transactions that committed long after they first wrote.
    commit_times: Mapping[int, int] = field(default_factory=dict, kw_only=True)

    def committed_at(self, write: Write) -> int:
        """For `Event.committed_at`. A subscription is not to blame for the time in a hold."""
        return 0 if write.held_by else self.commit_times.get(write.ticket, write.written)


class Request(NamedTuple):
    """An outbox row that no trigger wrote. Most ask numbering to look at a stored record."""

    operation: str
    row_id: str
    described: str = ""
    # Only for the requests that a batch makes.
    link: str = ""
    image: str = ""
    # The write that it goes on with, whose context its events get.
    cause: Write | None = None


def of_source(source: Source) -> Iterator[list[Write]]:
    """All its writes, a few at a time and in no useful order."""
    query = f"""SELECT {backend.outbox.FIELDS} FROM changes_outbox
        WHERE id > %s AND feed || '' = %s AND source = %s ORDER BY id LIMIT 200"""
    last = 0
    while writes := list(map(Write._make, sql.run(query, [last, source.feed.name, source.name]))):
        yield writes
        last = writes[-1].id


def own(source: Source, row_keys: Collection[str], most: int | None = None) -> list[Write]:
    """This transaction's undescribed writes to these rows, newest first.

    Touching another transaction's would keep them from numbering until this one ends.
    """
    # `+ 0` keeps the planner from also reading the feed's whole backlog in its index.
    rows = sql.run(
        f"SELECT {backend.outbox.FIELDS} {_of_rows()} AND described = '' AND held_by + 0 = 0"
        f" AND stamp != '' AND xact = {backend.dialect.XACT}"
        f" ORDER BY id DESC {f'LIMIT {most:d}' if most else ''}",
        [backend.dialect.as_json(row_keys), source.feed.name, source.name],
    )
    return list(map(Write._make, rows))


def pending_states(
    source: Source, row_keys: Collection[str], schema_hash: str
) -> dict[str, dict[int, bool]]:
    """For each row, its writes that have an image or a description: by id, whether it is held."""
    found = defaultdict[str, dict[int, bool]](dict)
    for row_key, id, held_by in sql.run(
        f"SELECT row_key, id, held_by {_of_rows()} AND (stamp = %s OR described != '')",
        [backend.dialect.as_json(row_keys), source.feed.name, source.name, schema_hash],
    ):
        found[row_key][id] = bool(held_by)
    return found


def last_writes(source: Source, row_keys: Collection[str]) -> dict[str, int]:
    """The id of the last write to each of these rows that is still in the outbox."""
    query = f"SELECT row_key, max(id) {_of_rows()} AND operation IN {tuple(CHANGES)} GROUP BY 1"
    return dict(sql.run(query, [backend.dialect.as_json(row_keys), source.feed.name, source.name]))


def of_related(source: Source, most: int) -> list[Write]:
    """Queued writes to the source's other tables, in no order."""
    query = f"""SELECT {backend.outbox.FIELDS} FROM changes_outbox WHERE feed = %s AND held_by = 0
        AND source = %s AND link != '' AND operation IN {tuple(CHANGES)} LIMIT %s"""
    return list(map(Write._make, sql.run(query, [source.feed.name, source.name, most])))


def _of_rows() -> str:
    # `|| ''` leaves only the index on row_key, whatever the statistics say of the feed's size.
    return (
        f"FROM {backend.outbox.table()} WHERE row_key {backend.dialect.AMONG}"
        " AND feed || '' = %s AND source = %s AND link = '' AND operation != 'conflict'"
    )


def attach(write: Write, described: str, *, unsure: bool = False) -> None:
    statement = f"UPDATE {backend.outbox.table()} SET described = %s, unsure = %s WHERE id = %s"
    sql.run(statement, [described, bool(unsure or write.unsure), write.id])


def request(source: Source, rows: Iterable[Request]) -> None:
    feed, dialect = source.feed.name, backend.dialect
    for chunk in chunks(rows, 300):
        context = current_text() if chunk[0].operation in WRITES else ""
        sql.run(
            f"""INSERT INTO {backend.outbox.table()} ({COLUMNS}, ticket, context)
            SELECT %s, %s, '', column1, column2, '', '', '', false, column3,
                {dialect.XACT}, {dialect.CLOCK}, {backend.outbox.ticket(feed)}, %s
            FROM (VALUES {", ".join(["(%s, %s, %s)"] * len(chunk))}) AS given""",
            [feed, source.name, context, *[str(value) for row in chunk for value in row[:3]]],
        )


def held(feed: str, hold_id: int, most: int, *, newest_first: bool = False) -> list[Write]:
    """The writes that wait for one `HeldRecord`."""
    order = "ticket DESC, id DESC" if newest_first else "ticket, id"
    query = f"""SELECT {backend.outbox.FIELDS} FROM changes_outbox
        WHERE feed = %s AND held_by = %s ORDER BY {order} LIMIT %s"""
    return list(map(Write._make, sql.run(query, [feed, hold_id, most])))


def has_all(writes: Sequence[Write]) -> bool:
    """Whether each is still there, as it was read. After a restore, ids may be reused."""
    rows = OutboxRow.objects.filter(AmongIntegers(F("pk"), tuple(it.id for it in writes)))
    found = set(rows.values_list("id", "written", "held_by")) if writes else set()
    return found == {(it.id, it.written, it.held_by) for it in writes}


def portable(rows: QuerySet[Any]) -> QuerySet[Any, Any]:
    """The values of outbox rows, of any release, as any kind of database can number them.

    Only its own kind can read an image. Without one, the stored row is described.
    """
    fields = rows.model._meta.concrete_fields
    blanks = {"old_image": "", "new_image": "", "stamp": "", "ticket": 0, "held_by": 0}
    columns: list[Any] = [
        Value(blanks[f.column]) if f.column in blanks else F(f.attname) for f in fields
    ]
    if rows.db == connection.alias and any(it.column == "ticket" for it in fields):
        columns[0] = backend.outbox.in_commit_order()
    return rows.values_list(*columns)
