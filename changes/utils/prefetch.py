"""`prefetch_related_objects`, without the queryset that it builds for each record and relation.

Those querysets took a third of a batch's time, and most functions only loop over the rows.

Rows with no ordering are sorted by key. The database's order depends on which records are fetched
together, and a record must be described alike in every batch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from django.db.models import Model, prefetch_related_objects
from django.utils.functional import SimpleLazyObject

BY_KEY = attrgetter("pk")


class Prefetched(SimpleLazyObject):  # type: ignore[type-arg]
    """A record's related rows. Any use other than iteration builds Django's queryset."""

    def __init__(self, record: Model, name: str, cache_name: str, rows: list[Model]) -> None:
        super().__init__(partial(_queryset, record, name, cache_name, rows))
        # setattr() would go to the queryset.
        self.__dict__["rows"] = rows

    def __iter__(self) -> Iterator[Model]:
        rows: list[Model] = self.__dict__["rows"]
        return iter(rows)

    # A lazy object does not pass these on by itself.
    def __or__(self, other: Any) -> Any:
        return self.all() | other

    def __and__(self, other: Any) -> Any:
        return self.all() & other

    def __xor__(self, other: Any) -> Any:
        return self.all() ^ other


def prefetch(records: Sequence[Model], lookups: Sequence[Any]) -> None:
    starts = [getattr(lookup, "prefetch_through", lookup).partition("__")[0] for lookup in lookups]
    others = []
    for lookup, start in zip(lookups, starts, strict=True):
        if lookup == start and starts.count(start) == 1 and _is_to_many(records[0], start):
            _prefetch_rows(records, start)
        else:
            others.append(lookup)
    prefetch_related_objects(records, *others)
    if any(not isinstance(it, str) or "__" in it or _is_to_many(records[0], it) for it in others):
        _sort_unordered(records)


def accessor_of(field: Any) -> str:
    """The name of a field's or a reverse relation's attribute."""
    is_reverse = hasattr(field, "get_accessor_name")
    return str((is_reverse and field.get_accessor_name()) or field.name)


def _is_to_many(record: Model, name: str) -> bool:
    many = [it for it in record._meta.get_fields() if it.one_to_many or it.many_to_many]
    return name in map(accessor_of, many)


def _prefetch_rows(records: Sequence[Model], name: str) -> None:
    # Try the class's attribute first, as Django does. django-taggit depends on that order.
    manager, rows = getattr(type(records[0]), name), defaultdict[Any, list[Model]](list)
    if not hasattr(manager, "get_prefetch_querysets"):
        manager = getattr(records[0], name)
    found, key_of_row, key_of_record, _, cache_name, _ = manager.get_prefetch_querysets(records)
    for row in found if getattr(found, "ordered", True) else sorted(found, key=BY_KEY):
        rows[key_of_row(row)].append(row)
    for record in records:
        own = rows[key_of_record(record)]
        _cache(record)[cache_name] = Prefetched(record, name, cache_name, own)


def _sort_unordered(records: Sequence[Model]) -> None:
    """Sort the rows that Django has prefetched for these records, at any depth."""
    queue, seen = list[Any](records), set[int]()
    for record in queue:
        if record is not None and id(record) not in seen:
            seen.add(id(record))
            queue += record._state.fields_cache.values()
            for rows in vars(record).get("_prefetched_objects_cache", {}).values():
                if type(rows) is not Prefetched:
                    if not rows.ordered:
                        rows._result_cache.sort(key=BY_KEY)
                    queue += rows


def _queryset(record: Model, name: str, cache_name: str, rows: list[Model]) -> Any:
    _cache(record).pop(cache_name, None)
    _cache(record)[cache_name] = queryset = getattr(record, name).get_queryset()
    queryset._result_cache, queryset._prefetch_done = rows, True
    return queryset


def _cache(record: Model) -> dict[str, Any]:
    cache: dict[str, Any] = vars(record).setdefault("_prefetched_objects_cache", {})
    return cache
