"""Reads the rows that triggers copied, as a query of their table would have given them."""

import sqlite3
from collections.abc import Sequence
from typing import Any

import orjson
from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import Model
from django.db.models.sql import Query

from changes.tracking.captures import Capture

Image = str | bytes
# A row's values, or why one of them could not be converted.
Values = list[Any] | Exception


def read(capture: Capture, images: Sequence[Image], fields: Sequence[Any] = ()) -> list[Values]:
    """The values of these fields, or of all that the capture copies."""
    if not images:
        return []
    database = connection
    columns = [field.get_col("image") for field in fields or capture.fields]
    compiler = Query(capture.model).get_compiler(DEFAULT_DB_ALIAS)
    converters = list(compiler.get_converters(columns).items())
    rows: Sequence[Any] = images
    if from_sqlite := database.vendor == "sqlite":
        reader = SQLiteReader([column.target for column in columns])
    else:
        rows = _from_postgresql(capture, compiler, columns, images, whole=not fields)

    found: list[Values] = []
    for row in rows:
        try:
            values = reader.read(row) if from_sqlite else list(row)
            for index, (functions, column) in converters:
                for convert in functions:
                    values[index] = convert(values[index], column, compiler.connection)
            found.append(values)
        except Exception as error:
            found.append(error)
    return found


def record(capture: Capture, values: Values) -> Model:
    """Fields that were not copied are deferred."""
    if isinstance(values, Exception):
        raise values
    return capture.source.model.from_db(DEFAULT_DB_ALIAS, capture.attnames, values)


def _from_postgresql(
    capture: Capture, compiler: Any, columns: list[Any], images: Sequence[Any], *, whole: bool
) -> Any:
    quote = connection.ops.quote_name
    selected = ", ".join(
        column.select_format(compiler, f"image.{quote(column.target.column)}", [])[0]
        for column in columns
    )
    given = "jsonb_array_elements(%s) AS given"
    table = f"jsonb_populate_recordset(NULL::{quote(capture.table)}, %s) AS image"
    if not whole:
        # Column by column, since the others may have changed their types.
        types = [f"{quote(c.target.column)} {c.target.db_type(connection)}" for c in columns]
        table = f"{given}, jsonb_to_record(given) AS image ({', '.join(types)})"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {selected} FROM {table}", [f"[{','.join(images)}]"])
        return cursor.fetchall()


class SQLiteReader:
    """An image is an array of objects. Blobs and reals in them are pairs of a tag and a text."""

    def __init__(self, fields: Sequence[Any]) -> None:
        self.names = [field.column for field in fields]
        # The driver converts by the first word of a column's declared type.
        words = [str(field.db_type(connection)).replace("(", " ").split()[0] for field in fields]
        self.converters = [
            (index, sqlite3.converters[word.upper()])
            for index, word in enumerate(words)
            if word.upper() in sqlite3.converters
        ]

    def read(self, image: Image) -> list[Any]:
        row, *rest = orjson.loads(image)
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
