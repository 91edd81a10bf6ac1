"""Reads rows as the ORM would, but prepares the query and its converters only once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, connections, router
from django.db.models import ForeignKey, Manager, Model, prefetch_related_objects
from django.db.models.sql import Query

from changes.utils import sql


class Columns:
    def __init__(self, fields: Sequence[Any]) -> None:
        self.compiler = Query(fields[0].model).get_compiler(DEFAULT_DB_ALIAS)
        self.columns = [field.get_col(field.model._meta.db_table) for field in fields]
        self.converters = list(self.compiler.get_converters(self.columns).items())

    def selected(self, table: str) -> str:
        names = (f"{table}.{connection.ops.quote_name(c.target.column)}" for c in self.columns)
        pairs = zip(self.columns, names, strict=True)
        return ", ".join(c.select_format(self.compiler, name, [])[0] for c, name in pairs)

    def convert(self, values: list[Any], database: Any) -> list[Any]:
        """Convert the driver's values, in place, to the values that a model holds."""
        for index, (functions, column) in self.converters:
            for convert in functions:
                values[index] = convert(values[index], column, database)
        return values


def bare_instance(model: type[Model], names: Sequence[str], values: Sequence[Any]) -> Model:
    """Holds a row's values. Making it runs none of the model's code, and sends no signal."""
    record = object.__new__(model)
    vars(record).update(zip(names, values, strict=True))
    return record


def fetch_related(records: Sequence[Model], paths: Iterable[str]) -> None:
    """A cheaper `prefetch_related_objects`. Django's costs more than the write being described."""
    onward: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        name, _, rest = path.partition("__")
        onward[name] += [rest] if rest else []
    for name, rests in onward.items() if records else ():
        field = records[0]._meta.get_field(name)
        if not (isinstance(field, ForeignKey) and _is_ordinary(field.related_model)):
            prefetch_related_objects(records, name, *(f"{name}__{rest}" for rest in rests))
            continue
        attname, remember = field.attname, field.set_cached_value
        # A deferred key is left for Django to load.
        pairs = [(it, values[attname]) for it in records if attname in (values := vars(it))]
        found = _fetch(field, {key for _, key in pairs} - {None})
        for record, key in pairs:
            if (related := found.get(key)) is not None or key is None:
                remember(record, related)
        fetch_related(list(found.values()), rests)


def _is_ordinary(model: Any) -> bool:
    """Whether the model has a plain manager, no parent tables, and is in the default database."""
    simple = type(model._base_manager) is Manager and not model._meta.get_parent_list()
    return simple and router.db_for_write(model) == DEFAULT_DB_ALIAS


def _fetch(key: Any, values: set[Any]) -> dict[Any, Model]:
    if not values:
        return {}
    model, target, database = key.related_model, key.target_field, connections[DEFAULT_DB_ALIAS]
    columns, names, start = _select(key)
    params = [target.get_db_prep_value(value, database) for value in values]
    rows = sql.run(f"{start} IN ({', '.join(['%s'] * len(params))})", params)
    found = (model.from_db(DEFAULT_DB_ALIAS, names, columns.convert([*r], database)) for r in rows)
    return {getattr(record, target.attname): record for record in found}


@cache
def _select(key: Any) -> tuple[Columns, list[str], str]:
    meta, quote = key.related_model._meta, connection.ops.quote_name
    columns, table = Columns(meta.concrete_fields), quote(meta.db_table)
    start = f"SELECT {columns.selected(table)} FROM {table} WHERE {quote(key.target_field.column)}"
    return columns, [field.attname for field in meta.concrete_fields], start.replace("%", "%%")
