"""The queue between writers and numbering."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from django.db import connection

from changes.feeds import Source
from changes.utils import sql
from changes.utils.among import AMONG, as_json
from changes.utils.chunks import chunks
from changes.utils.statements import Statements
from changes.utils.times import time_of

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
    # The same for one transaction's writes. Zero if it is not known, as on SQLite.
    ticket: int

    @property
    def time(self) -> datetime:
        return time_of(self.written)


class Request(NamedTuple):
    """Asks numbering to look at a stored record."""

    operation: str
    row_id: str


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
        f"SELECT {FIELDS[connection.vendor]} {_of_rows()} AND described = ''"
        f" AND stamp != '' AND xact = {XACT[connection.vendor]}"
        f" ORDER BY id DESC {f'LIMIT {most:d}' if most else ''}",
        [as_json(row_keys), source.feed.name, source.name],
    )
    return list(map(Write._make, rows))


def pending_states(
    source: Source, row_keys: Collection[str], schema_hash: str
) -> dict[str, set[int]]:
    """For each row, the ids of its writes that have an image or a description of their own."""
    found = defaultdict(set)
    for row_key, id in sql.run(
        f"SELECT row_key, id {_of_rows()} AND (stamp = %s OR described != '')",
        [as_json(row_keys), source.feed.name, source.name, schema_hash],
    ):
        found[row_key].add(id)
    return found


def _of_rows() -> str:
    # `|| ''` leaves only the index on row_key, whatever the statistics say of the feed's size.
    return (
        f"FROM changes_outbox WHERE row_key {AMONG[connection.vendor]} AND feed || '' = %s"
        " AND source = %s AND link = '' AND operation != 'conflict'"
    )


def attach(write: Write, described: str) -> None:
    sql.run("UPDATE changes_outbox SET described = %s WHERE id = %s", [described, write.id])


def add(source: Source, rows: Iterable[tuple[str, str, str]]) -> None:
    """Add rows with no image: each an operation, a key, and a description or ""."""
    feed, vendor = sql.literal(source.feed.name), connection.vendor
    ticket = f"(SELECT changes_take_ticket({feed}))" if vendor == "postgresql" else "0"
    for chunk in chunks(rows, 300):
        sql.run(
            f"""INSERT INTO changes_outbox ({COLUMNS}, ticket)
            SELECT {feed}, %s, '', column1, column2, '', '', '', false, column3,
                {XACT[vendor]}, {sql.CLOCK[vendor]}, {ticket}
            FROM (VALUES {", ".join(["(%s, %s, %s)"] * len(chunk))}) AS given""",
            [source.name, *[str(value) for row in chunk for value in row]],
        )


def request(source: Source, requests: Iterable[Request]) -> None:
    add(source, ((operation, row_id, "") for operation, row_id in requests))


def remove(writes: Sequence[Write], statements: Statements) -> None:
    listed = ",".join([str(write.id) for write in writes])
    if connection.vendor == "postgresql":
        statements.add("DELETE FROM changes_outbox WHERE id = ANY (%s)", f"{{{listed}}}")
    else:
        statements.add(f"DELETE FROM changes_outbox WHERE id {AMONG['sqlite']}", f"[{listed}]")
