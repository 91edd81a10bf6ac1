"""An image is a JSON array of objects. Blobs and reals in them are pairs of a tag and a text."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any

import orjson
from django.db import DataError, Error, connection

from changes.capture.images import Image
from changes.capture.tables import Capture, column_of
from changes.utils.rows import Columns


class Reader:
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


def reader(capture: Capture, fields: Sequence[Any]) -> Reader:
    return Reader(fields or capture.fields)


def is_bad_value(error: Error) -> bool:
    # The driver has no class of its own for text that is not UTF-8.
    return isinstance(error, DataError) or str(error).startswith("Could not decode to UTF-8")
