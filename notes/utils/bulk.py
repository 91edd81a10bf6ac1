"""Inserts several times faster than `bulk_create`. Nothing here sends a signal."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models

COPY_FROM_ROWS = 20
# Their Python values go to either database as they are.
PLAIN_FIELDS = (models.CharField, models.TextField, models.IntegerField, models.BooleanField)

Rows = Sequence[Sequence[Any]]


def insert(table: str, columns: Sequence[str], rows: Rows, using: str = DEFAULT_DB_ALIAS) -> None:
    """Rows of values as the database takes them."""
    if not rows:
        return
    database = connections[using]
    quote = database.ops.quote_name
    target = f"{quote(table)} ({', '.join(map(quote, columns))})"
    slots = f"({', '.join(['%s'] * len(columns))})"
    with database.cursor() as cursor:
        if database.vendor == "sqlite":
            cursor.executemany(f"INSERT INTO {target} VALUES {slots}", rows)
        elif len(rows) < COPY_FROM_ROWS:
            values = [value for row in rows for value in row]
            cursor.execute(f"INSERT INTO {target} VALUES {', '.join([slots] * len(rows))}", values)
        else:
            with database.wrap_database_errors, cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)


def attributes(model: type[models.Model]) -> list[str]:
    return [field.attname for field in model._meta.concrete_fields]


def insert_values(model: type[models.Model], rows: Rows, using: str = DEFAULT_DB_ALIAS) -> None:
    """Rows of Python values, in the order of `attributes(model)`."""
    database, fields = connections[using], model._meta.concrete_fields
    adapted = [list(row) for row in rows]
    for index, field in enumerate(fields):
        if not isinstance(getattr(field, "target_field", field), PLAIN_FIELDS):
            for row in adapted:
                row[index] = field.get_db_prep_save(row[index], database)
    insert(model._meta.db_table, [str(field.column) for field in fields], adapted, using)


def insert_records(records: Sequence[models.Model]) -> None:
    """Unsaved records of one model, with primary keys from `next_ids`."""
    if records:
        model = type(records[0])
        insert_values(model, list(map(attrgetter(*attributes(model)), records)))


def next_ids(model: type[models.Model], count: int) -> list[int]:
    """Primary keys for rows that this transaction will insert."""
    database, table = connections[DEFAULT_DB_ALIAS], model._meta.db_table
    if database.vendor == "sqlite":
        # The transaction holds the only write lock.
        last = model._base_manager.aggregate(last=models.Max("pk"))["last"] or 0
        return list(range(last + 1, last + count + 1))
    with database.cursor() as cursor:
        cursor.execute(
            "SELECT nextval((SELECT pg_get_serial_sequence(%s, 'id')::regclass))"
            " FROM generate_series(1, %s)",
            [table, count],
        )
        return [pk for (pk,) in cursor.fetchall()]
