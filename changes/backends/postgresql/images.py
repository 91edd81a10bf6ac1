"""An image is a JSON object, which the database turns back into a row."""

from collections.abc import Sequence
from typing import Any

from django.db import DataError, Error, connection

from changes.backends.postgresql.tickets import dollar_quoted
from changes.capture.tables import Capture
from changes.utils.rows import Columns
from changes.utils.sql import run

ROW_TYPE = "SELECT reltype::regtype::text FROM pg_class WHERE oid = %s::regclass"


class Reader:
    def __init__(self, capture: Capture, fields: Sequence[Any]) -> None:
        # Single columns are read from outdated images too.
        self.needs_savepoint = bool(fields)
        quote = connection.ops.quote_name
        self.columns = Columns(fields or capture.fields)
        # A table's name may also be that of a built-in type, such as line.
        [(row_type,)] = run(ROW_TYPE, [quote(capture.table)])
        before, self.end = f"json_populate_recordset(NULL::{row_type}, ", ") AS image"
        if fields:
            # Column by column, since the others may have changed their types.
            types = ", ".join(f"{quote(f.column)} {f.db_type(connection)}" for f in fields)
            before, self.end = "json_to_recordset(", f") AS image ({types})"
        self.start = f"SELECT {self.columns.selected('image')} FROM {before}"

    def fetch(self, images: Sequence[Any]) -> Sequence[Any]:
        return run(self.start + dollar_quoted(f"[{','.join(images)}]") + self.end)

    def values(self, row: Any) -> list[Any]:
        return list(row)


def reader(capture: Capture, fields: Sequence[Any]) -> Reader:
    return Reader(capture, fields)


def is_bad_value(error: Error) -> bool:
    return isinstance(error, DataError)
