"""The other rows that decide which rows a list has, and in what order."""

from collections.abc import Iterator
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import Model

from changes.capture import relations
from changes.feeds import concrete
from changes.pipeline.query_reads import tables_in
from changes.utils.prefetch import accessor_of


def joined_by(model: type[Model]) -> tuple[list[str], set[type[Model]]]:
    """The paths that its default manager and ordering join, and any models that no path reaches."""
    query: Any = model._default_manager.all().values_list("pk").query
    if query.is_empty():
        return [], set()
    sql = query.get_compiler(DEFAULT_DB_ALIAS).as_sql()[0]
    paths = {it for path in _paths(query) if (it := relations.canonical(model, path))}
    ends = [model, *(join.model for path in paths for join in relations.joins(model, path))]
    reached = {table for it in ends for table in relations.tables_of(concrete(it))}
    return sorted(paths), set(tables_in(sql)) - reached


def _paths(query: Any) -> Iterator[str]:
    paths: dict[str, str] = {}
    for alias, join in query.alias_map.items():
        field, before = getattr(join, "join_field", None), paths.get(join.parent_alias, "")
        is_parent = getattr(getattr(field, "remote_field", None), "parent_link", False)
        name = field and not is_parent and accessor_of(field)
        paths[alias] = relations.extend(before, name) if name else before
        if name:
            yield paths[alias]
