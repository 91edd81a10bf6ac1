"""Reads the rows that triggers copied, as a query of their table would have given them."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import orjson
from django.db import DEFAULT_DB_ALIAS, DataError, connection, connections, transaction
from django.db.models import Model

from changes.capture.tables import Capture, column_of
from changes.utils import sql
from changes.utils.rows import Columns

Image = str | bytes
# A row's values, or why one of them could not be converted.
Values = list[Any] | Exception


class Unreadable(Exception):
    """The row holds a value that Django cannot read. Trying again will not help."""


def read(capture: Capture, images: Sequence[Image], fields: Sequence[Any] = ()) -> list[Values]:
    """The values of these fields, or of all that the capture copies."""
    if not images:
        return []
    reader = _reader(capture, tuple(fields))
    try:
        with transaction.atomic() if reader.needs_savepoint else nullcontext():
            return read_or_fail(capture, images, fields)
    except DataError as error:
        # If this broke the transaction, the next attempt at the batch will be ready for it.
        reader.needs_savepoint = True
        return [read(capture, [one], fields)[0] for one in images] if images[1:] else [error]


def read_or_fail(
    capture: Capture, images: Sequence[Image], fields: Sequence[Any] = ()
) -> list[Values]:
    """For a write that should fail if the database cannot read its image."""
    database, found = connections[DEFAULT_DB_ALIAS], list[Values]()
    reader = _reader(capture, tuple(fields))
    for row in reader.fetch(images):
        try:
            found.append(reader.columns.convert(reader.values(row), database))
        except Exception as error:
            found.append(error)
    return found


def records(capture: Capture, images: Sequence[Image]) -> list[Model | Unreadable]:
    found: list[Model | Unreadable] = []
    for values in read(capture, images):
        try:
            found.append(record(capture, values))
        except Exception as error:
            found.append(error if isinstance(error, Unreadable) else Unreadable(error))
    return found


def record(capture: Capture, values: Values) -> Model:
    """Fields that were not copied are deferred."""
    if isinstance(values, Exception):
        raise Unreadable(values)
    return capture.source.model.from_db(DEFAULT_DB_ALIAS, capture.attnames, values)


def was_completed(capture: Capture, record: Model) -> bool:
    """Whether a deferred field has been read from the stored row, which may be newer."""
    return not vars(record).keys().isdisjoint(capture.left_out)


@cache
def _reader(capture: Capture, fields: tuple[Any, ...]) -> "PostgreSQLReader | SQLiteReader":
    if connection.vendor == "sqlite":
        return SQLiteReader(fields or capture.fields)
    return PostgreSQLReader(capture, fields)


class PostgreSQLReader:
    """An image is an object, which the database turns back into a row."""

    def __init__(self, capture: Capture, fields: Sequence[Any]) -> None:
        # Single columns are read from outdated images too.
        self.needs_savepoint = bool(fields)
        quote = connection.ops.quote_name
        self.columns = Columns(fields or capture.fields)
        # A table's name may also be that of a built-in type, such as line.
        query = "SELECT reltype::regtype::text FROM pg_class WHERE oid = %s::regclass"
        [(row_type,)] = sql.run(query, [quote(capture.table)])
        rows = f"json_populate_recordset(NULL::{row_type}, %s) AS image"
        if fields:
            # Column by column, since the others may have changed their types.
            types = ", ".join(f"{quote(f.column)} {f.db_type(connection)}" for f in fields)
            rows = f"json_to_recordset(%s) AS image ({types})"
        self.statement = f"SELECT {self.columns.selected('image')} FROM {rows}"

    def fetch(self, images: Sequence[Any]) -> Sequence[Any]:
        return sql.run(self.statement, [f"[{','.join(images)}]"])

    def values(self, row: Any) -> list[Any]:
        return list(row)


class SQLiteReader:
    """An image is an array of objects. Blobs and reals in them are pairs of a tag and a text."""

    def __init__(self, fields: Sequence[Any]) -> None:
        self.needs_savepoint = False
        self.columns = Columns(fields)
        self.names = list(map(column_of, fields))
        # The driver converts by the first word of a column's declared type.
        words = [str(field.db_type(connection)).replace("(", " ").split()[0] for field in fields]
        self.converters = [
            (index, sqlite3.converters[word.upper()])
            for index, word in enumerate(words)
            if word.upper() in sqlite3.converters
        ]

    def fetch(self, images: Sequence[Any]) -> Sequence[Any]:
        return images

    def values(self, image: Image) -> list[Any]:
        row, *rest = _parse(image)
        for part in rest:
            row |= part
        values = [row[name] for name in self.names]
        for index, value in enumerate(values):
            if type(value) is list:
                values[index] = bytes.fromhex(value[1]) if value[0] == "blob" else float(value[1])
        for index, convert in self.converters:
            if (value := values[index]) is not None:
                values[index] = convert(value if type(value) is bytes else str(value).encode())
        return values


def _parse(image: Image) -> Any:
    try:
        return orjson.loads(image)
    except orjson.JSONDecodeError:
        # The triggers do not escape control characters, which only the slower parser allows.
        return json.loads(image if isinstance(image, str) else image.decode(), strict=False)
