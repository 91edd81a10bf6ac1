"""The queue between writers and numbering. Its ids order each record's writes."""

from collections.abc import Collection, Iterable, Iterator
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
# A range and not `=`, so that PostgreSQL cannot choose to walk other feeds' rows by id.
OF_FEED = "FROM changes_outbox WHERE feed BETWEEN %(feed)s AND %(feed)s"
OLDEST = f"(SELECT id {OF_FEED} ORDER BY feed, id LIMIT 1)"
# From the newest end: while a backup runs, deleted rows pile up at the other.
HAS_ROWS = f"(SELECT id {OF_FEED} ORDER BY feed DESC, id DESC LIMIT 1) IS NOT NULL"
BATCH_BYTES = 4 * 1024 * 1024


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
    id: int
    source: str
    link: str
    operation: str
    row_key: str
    # Bytes, since SQLite may hold text that is not UTF-8.
    old_image: str | bytes
    new_image: str | bytes
    stamp: str
    unsure: bool
    described: str
    written: int

    @property
    def time(self) -> datetime:
        return time_of(self.written)


FIELDS = {
    "postgresql": ", ".join(Write._fields),
    "sqlite": ", ".join(f"CAST({n} AS BLOB)" if "image" in n else n for n in Write._fields),
}


def oldest(feed: str, most: int, after: int = 0) -> tuple[list[Write], bool]:
    """The next committed writes, and whether there may be more."""
    params: dict[str, str | int] = {
        "feed": feed,
        "after": after,
        "most": most,
        "bytes": BATCH_BYTES,
    }
    fields = FIELDS[connection.vendor]
    rows = f"{OF_FEED} AND id > %(after)s ORDER BY feed, id LIMIT %(most)s"
    statement = f"SELECT {fields} {rows}"
    if connection.vendor == "postgresql":
        # It sends a whole result at once, so the cut must be made there.
        size = "octet_length(old_image) + octet_length(new_image) + octet_length(described)"
        statement = f"""SELECT {fields} FROM (
            SELECT *, sum({size}) OVER (ORDER BY id) - ({size}) AS before
            FROM (SELECT * {rows}) AS next
        ) AS sized WHERE before < %(bytes)s ORDER BY id"""
    writes, size_read = [], 0
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        for write in map(Write._make, cursor):
            writes.append(write)
            size_read += len(write.old_image) + len(write.new_image) + len(write.described)
            if size_read >= BATCH_BYTES:
                break
    # PostgreSQL cut the batch by bytes, but len() counts characters, of up to four bytes each.
    return writes, len(writes) == most or size_read * 4 >= BATCH_BYTES


def every(feed: str) -> Iterator[list[Write]]:
    writes, _ = oldest(feed, 1000)
    while writes:
        yield writes
        writes, _ = oldest(feed, 1000, writes[-1].id)


def own(source: Source, row_keys: Collection[str], most: int | None = None) -> list[Write]:
    """This transaction's undescribed writes to these rows, newest first.

    Touching another transaction's would keep them from numbering until this one ends.
    """
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT {FIELDS[connection.vendor]} {_of_rows()} AND described = ''"
            f" AND stamp != '' AND xact = {XACT[connection.vendor]}"
            f" ORDER BY id DESC {f'LIMIT {most:d}' if most else ''}",
            [as_json(row_keys), source.feed.name, source.name],
        )
        return list(map(Write._make, cursor.fetchall()))


def states(source: Source, row_keys: Collection[str], stamp: str) -> dict[str, tuple[int, int]]:
    """For each row: how many pending writes have a state of their own, and the last one's id."""
    rows = sql.run(
        f"SELECT row_key, count(*), max(id) {_of_rows()}"
        " AND (stamp = %s OR described != '') GROUP BY row_key",
        [as_json(row_keys), source.feed.name, source.name, stamp],
    )
    return {row_key: (count, last) for row_key, count, last in rows}


def _of_rows() -> str:
    # `|| ''` leaves only the index on row_key, whatever the statistics say of the feed's size.
    return (
        f"FROM changes_outbox WHERE row_key {AMONG[connection.vendor]} AND feed || '' = %s"
        " AND source = %s AND link = '' AND operation != 'conflict'"
    )


def attach(write: Write, described: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            "UPDATE changes_outbox SET described = %s WHERE id = %s", [described, write.id]
        )


def add(source: Source, rows: Iterable[tuple[str, str, str]]) -> None:
    """Rows with no image: each an operation, a key, and a description or ""."""
    when = f"{XACT[connection.vendor]}, {sql.CLOCK[connection.vendor]}"
    with connection.cursor() as cursor:
        for chunk in chunks(rows, 300):
            cursor.execute(
                f"INSERT INTO changes_outbox ({COLUMNS})"
                f" SELECT %s, %s, '', column1, column2, '', '', '', false, column3, {when}"
                f" FROM (VALUES {', '.join(['(%s, %s, %s)'] * len(chunk))}) AS given",
                [source.feed.name, source.name, *[str(value) for row in chunk for value in row]],
            )


def request(source: Source, rows: Iterable[tuple[str, str]]) -> None:
    """Ask numbering to look at stored records. Each row is an operation and a record's key."""
    add(source, ((operation, row_id, "") for operation, row_id in rows))


def remove(ids: Collection[int], statements: Statements) -> None:
    listed = ",".join(map(str, ids))
    if connection.vendor == "postgresql":
        statements.add("DELETE FROM changes_outbox WHERE id = ANY (%s)", f"{{{listed}}}")
    else:
        statements.add(f"DELETE FROM changes_outbox WHERE id {AMONG['sqlite']}", f"[{listed}]")
