"""The queue between writers and numbering."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from django.db import connection

from changes.feeds import Source
from changes.utils import sql
from changes.utils.among import AMONG, as_json
from changes.utils.chunks import chunks
from changes.utils.statements import Statements
from changes.utils.times import time_of

BATCH_BYTES = 4 * 1024 * 1024
COLUMNS = (
    "feed, source, link, operation, row_key, old_image, new_image, stamp, unsure, described,"
    " xact, written"
)
# SQLite has one writer at a time, so it need not tell them apart.
XACT = {"postgresql": "pg_current_xact_id()::text::bigint", "sqlite": "0"}
# The columns of a `Write`, with their types on PostgreSQL.
WRITE_COLUMNS = {
    "id": "bigint",
    **dict.fromkeys(["source", "link", "operation", "row_key", "old_image", "new_image"], "text"),
    "stamp": "text",
    "unsure": "boolean",
    "described": "text",
    **dict.fromkeys(["written", "ticket"], "bigint"),
}
FIELDS = {
    "postgresql": ", ".join(WRITE_COLUMNS),
    "sqlite": ", ".join(f"CAST({n} AS BLOB)" if "image" in n else n for n in WRITE_COLUMNS),
}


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


CHANGES = {"insert": "created", "update": "updated", "delete": "deleted"}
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
    # The same for one transaction's writes. Zero if it is not known, and below if it is held.
    ticket: int

    @property
    def time(self) -> datetime:
        return time_of(self.written)

    @property
    def size(self) -> int:
        return len(self.old_image) + len(self.new_image) + len(self.described)


class Request(NamedTuple):
    """An outbox row that no trigger wrote. Most ask numbering to look at a stored record."""

    operation: str
    row_id: str
    described: str = ""
    link: str = ""
    image: str = ""


def of_source(source: Source) -> Iterator[list[Write]]:
    """All its writes, a few at a time and in no useful order."""
    query = f"""SELECT {FIELDS[connection.vendor]} FROM changes_outbox
        WHERE id > %s AND feed || '' = %s AND source = %s ORDER BY id LIMIT 200"""
    last = 0
    while writes := list(map(Write._make, sql.run(query, [last, source.feed.name, source.name]))):
        yield writes
        last = writes[-1].id


def own(source: Source, row_keys: Collection[str], most: int | None = None) -> list[Write]:
    """This transaction's undescribed writes to these rows, newest first.

    Touching another transaction's would keep them from numbering until this one ends.
    """
    rows = sql.run(
        f"SELECT {FIELDS[connection.vendor]} {_of_rows()} AND described = '' AND ticket >= 0"
        f" AND stamp != '' AND xact = {XACT[connection.vendor]}"
        f" ORDER BY id DESC {f'LIMIT {most:d}' if most else ''}",
        [as_json(row_keys), source.feed.name, source.name],
    )
    return list(map(Write._make, rows))


def pending_states(
    source: Source, row_keys: Collection[str], schema_hash: str
) -> dict[str, dict[int, bool]]:
    """For each row, its writes that have an image or a description: by id, whether it is held."""
    found = defaultdict[str, dict[int, bool]](dict)
    for row_key, id, ticket in sql.run(
        f"SELECT row_key, id, ticket {_of_rows()} AND (stamp = %s OR described != '')",
        [as_json(row_keys), source.feed.name, source.name, schema_hash],
    ):
        found[row_key][id] = ticket < 0
    return found


@cache
def _schema() -> str:
    """The outbox's schema and a dot, for a writer whose search_path may leave that out.

    Empty if several schemas have an outbox, since only the search_path can choose then.
    """
    if connection.vendor == "sqlite":
        return ""
    query = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = 'changes_outbox'"
    schemas = sql.run_uncounted(query)
    return f"{schemas[0][0]}.".replace("%", "%%") if len(schemas) == 1 else ""


def _of_rows() -> str:
    # `|| ''` leaves only the index on row_key, whatever the statistics say of the feed's size.
    return (
        f"FROM {_schema()}changes_outbox WHERE row_key {AMONG[connection.vendor]}"
        " AND feed || '' = %s AND source = %s AND link = '' AND operation != 'conflict'"
    )


def attach(write: Write, described: str) -> None:
    statement = f"UPDATE {_schema()}changes_outbox SET described = %s WHERE id = %s"
    sql.run(statement, [described, write.id])


def request(source: Source, rows: Iterable[Request], held_by: int = 0) -> None:
    feed, vendor = sql.literal(source.feed.name), connection.vendor
    needs_ticket = vendor == "postgresql" and not held_by
    ticket = f"(SELECT {_schema()}changes_take_ticket({feed}))" if needs_ticket else -held_by
    for chunk in chunks(rows, 180):
        sql.run(
            f"""INSERT INTO {_schema()}changes_outbox ({COLUMNS}, ticket)
            SELECT {feed}, %s, column4, column1, column2, '', column5, '', false, column3,
                {XACT[vendor]}, {sql.CLOCK[vendor]}, {ticket}
            FROM (VALUES {", ".join(["(%s, %s, %s, %s, %s)"] * len(chunk))}) AS given""",
            [source.name, *[str(value) for row in chunk for value in row]],
        )


def as_writes(source: Source, rows: Iterable[Request], clock: int) -> list[Write]:
    """What `request` would store, with ids above those of all real rows."""
    return [
        Write(id, source.name, link, operation, row_id, "", image, "", False, described, clock, 0)
        for id, (operation, row_id, described, link, image) in enumerate(rows, 2**62)
    ]


def held(feed: str, hold_id: int, most: int, newest_first: bool) -> list[Write]:
    """The writes that wait for one `HeldRecord`."""
    query = f"""SELECT {FIELDS[connection.vendor]} FROM changes_outbox
        WHERE feed = %s AND ticket = %s ORDER BY id {"DESC" * newest_first} LIMIT %s"""
    return list(map(Write._make, sql.run(query, [feed, -hold_id, most])))


def hold(pairs: Sequence[tuple[int, int]]) -> None:
    """Take writes out of the queue. Each pair is the ids of a `HeldRecord` and of a write."""
    sql.run_each("UPDATE changes_outbox SET ticket = %s WHERE id = %s", [(-a, b) for a, b in pairs])


def drop_held(feed: str, pairs: Sequence[tuple[int, int]]) -> None:
    """Each pair is a `HeldRecord`'s id, and the id of the first write that it keeps."""
    statement = "DELETE FROM changes_outbox WHERE feed = %s AND ticket = %s AND id < %s"
    sql.run_each(statement, [(feed, -hold_id, id) for hold_id, id in pairs])


def remove(writes: Sequence[Write], statements: Statements) -> None:
    listed = ",".join([str(write.id) for write in writes])
    if connection.vendor == "postgresql":
        statements.add("DELETE FROM changes_outbox WHERE id = ANY (%s)", f"{{{listed}}}")
    else:
        statement = "DELETE FROM changes_outbox WHERE id IN (SELECT value FROM json_each(%s))"
        statements.add(statement, f"[{listed}]")
