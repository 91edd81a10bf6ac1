"""Inserts models' rows without making instances, or in one round trip. It sends no signal."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models

from changes.utils.chunks import chunks
from changes.utils.json import to_exact_json

Rows = Sequence[Sequence[Any]]

MOST_PARAMETERS = 5000
# Their Python values go to SQLite as they are.
PLAIN_FIELDS = (models.CharField, models.TextField, models.IntegerField, models.BooleanField)


def attributes(model: type[models.Model]) -> list[str]:
    return [field.attname for field in model._meta.concrete_fields]


def insert_values(model: type[models.Model], rows: Rows, using: str = DEFAULT_DB_ALIAS) -> None:
    """Rows of Python values, in the order of `attributes(model)`."""
    database, fields = connections[using], model._meta.concrete_fields
    table, columns = model._meta.db_table, [str(field.column) for field in fields]
    with database.cursor() as cursor:
        if database.vendor == "postgresql":
            # Not by COPY: no time limit frees the locks of a process that freezes in one.
            statement, objects = _insert_json(table, columns, rows)
            cursor.execute(statement, [objects])
            return
        adapted = [list(row) for row in rows]
        for index, field in enumerate(fields):
            if not isinstance(getattr(field, "target_field", field), PLAIN_FIELDS):
                for row in adapted:
                    row[index] = field.get_db_prep_save(row[index], database)
        # Not executemany: on a table with triggers, SQLite journals each statement's pages.
        for chunk in chunks(adapted, MOST_PARAMETERS // len(columns)):
            values = ", ".join([f"({', '.join(['%s'] * len(columns))})"] * len(chunk))
            cursor.execute(
                f'INSERT INTO "{table}" ({_names(columns)}) VALUES {values}', [*chain(*chunk)]
            )


def insert_columns(model: type[models.Model], rows: Sequence[dict[str, Any]]) -> None:
    """Rows by attribute name, with primary keys from `next_ids`. The rest take their defaults."""
    defaults = {field.attname: field.get_default() for field in model._meta.concrete_fields}
    in_order = itemgetter(*defaults)
    insert_values(model, [in_order(defaults | row) for row in rows])


def can_insert_alone() -> bool:
    """In a transaction, an error would need a savepoint. SQLite has no round trips to save."""
    database = connections[DEFAULT_DB_ALIAS]
    return database.vendor == "postgresql" and database.get_autocommit()


def insert_alone(records: Sequence[models.Model], condition: str, params: list[Any]) -> bool:
    """Stores and commits new records of one model in one round trip, if the SQL condition holds.

    Their values must be JSON's types or times. They get their primary keys.
    """
    database, meta = connections[DEFAULT_DB_ALIAS], records[0]._meta
    fields = [field for field in meta.concrete_fields if not field.primary_key]
    values = map(attrgetter(*(field.attname for field in fields)), records)
    statement, rows = _insert_json(meta.db_table, [str(it.column) for it in fields], [*values])
    with database.cursor() as cursor:
        cursor.execute(f"{statement} WHERE {condition} RETURNING id", [rows, *params])
        if not (keys := cursor.fetchall()):
            return False
    for record, (pk,) in zip(records, keys, strict=True):
        record.pk, record._state.adding, record._state.db = pk, False, database.alias
    return True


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


def _insert_json(table: str, columns: Sequence[str], rows: Rows) -> tuple[str, str]:
    """For PostgreSQL: an INSERT that further clauses may follow, and its one parameter."""
    objects = to_exact_json([dict(zip(columns, row, strict=True)) for row in rows]).decode()
    names, given = _names(columns), f"json_populate_recordset(NULL::{table}, %s) AS given"
    return f"INSERT INTO {table} ({names}) SELECT {names} FROM {given}", objects


def _names(columns: Sequence[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)
