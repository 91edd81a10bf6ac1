"""Works out which relations, columns and tables a describe function's queries read.

It goes by the text of Django's SQL. What it cannot tie to a path counts as a read of a whole table.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from django.apps import apps
from django.db import connection
from django.db.models import Model

from changes.capture import keys, noticed, relations
from changes.capture.noticed import Kind, Read
from changes.capture.relations import Step, tables_of
from changes.capture.tables import unwatched_fields
from changes.feeds import Source, concrete
from changes.utils.attempts import attempt

TABLE = re.compile(r'\b(?:FROM|JOIN)\s+(?:ONLY\s+)?((?:"[^"]+"|\w+)(?:\.(?:"[^"]+"|\w+))?)', re.I)
# Longer paths are left to audits, or a function that climbs a tree would add a path for each level.
LONGEST_PATH = 5
# How many queries' analyses are kept. The text of a prefetch may take 50 KB.
CACHED = 256
# The engine's own tables, and one whose rows never change.
IGNORED_APPS = ("changes", "changes_webhooks", "contenttypes")

# None stands for an instance that no path is known to lead to.
Path = str | None


class Rows(NamedTuple):
    """Some rows of a table: those with a value in one field, or all of them."""

    model: type[Model]
    field: Any = None
    value: str | None = None


class Trace:
    """The reads of one call. It notes those that are new."""

    def __init__(self, source: Source, records: Sequence[object], is_noting: bool = True) -> None:
        self.is_noting = is_noting
        self.source, self.records = source, [it for it in records if isinstance(it, Model)]
        self.rows, self.columns = set[Rows](), set[Read]()
        self.paths: dict[int, tuple[Model, Path]] = {}

    def add(self, sql: str, params: Any, hint: Model | None) -> None:
        """`hint` is the instance that Django has named to the routers for this query."""
        if not (tables := tables_in(sql)):
            return
        values = {as_text(it) for it in params or ()}
        owner, steps = self._start(sql, values, hint)
        is_reload = hint is not None and owner is hint and not steps
        if unwatched := unwatched_fields(self.source):
            for field in _fields_in(sql, tuple(unwatched), is_reload):
                self.add_column(field)
        if not self.records:
            return
        chosen = [(it.joins[0].far, _value_of(owner, it)) for it in steps]
        if owner is not None and not steps:
            chosen = [(owner._meta.pk, as_text(owner.pk))]
        self.rows.update(Rows(concrete(field.model), field, value) for field, value in chosen)
        exact = {concrete(field.model) for field, _ in chosen}
        self.rows.update(Rows(it) for it in tables if it not in exact or tables.count(it) > 1)

        if not self.is_noting:
            return
        for start in [None] if owner is None else self._paths_to(owner):
            model: Any = type(owner) if start is not None else None
            is_whole = len(steps) == 1 and (
                owner is hint if steps[0].is_to_one else _reads_all(sql, owner, steps[0])
            )
            for read in _reads(self.source, sql, start, model, tuple(steps), is_whole):
                noticed.note(self.source, read)

    def add_column(self, field: Any) -> None:
        self.columns.add(read := unwatched_fields(self.source)[field])
        # Elsewhere `fields` says what counts as an update.
        if self.source.feed.snapshot:
            noticed.note(self.source, read)

    def _start(self, sql: str, values: set[str], hint: Model | None) -> tuple[Any, list[Step]]:
        """The instance that a query starts from, and the relations that it follows from there.

        A query for that instance's own row follows no relation.
        """
        is_narrow = not re.search(r"\b(OR|NOT|UNION)\b", sql)
        owners = [hint] if hint is not None else []
        for owner in [*owners, *self.records[:2]] if is_narrow else owners:
            fitting = _steps_in(sql, type(owner))
            steps = [it for it in fitting if _value_of(owner, it) in values]
            if steps:
                return owner, steps
            key = set(map(as_text, keys.key_of(type(owner), owner)))
            if key <= values and _is_by_key(sql, type(owner)):
                return owner, []
            # A prefetch names its first instance, whose foreign key may be null.
            if owner is hint and (unset := [it for it in fitting if not _value_of(owner, it)]):
                return owner, unset
        return None, []

    def _paths_to(self, instance: Model) -> list[Path]:
        if id(instance) not in self.paths:
            self.paths = {id(it): (it, path) for it, path in instances_around(self.records)}
        if found := self.paths.get(id(instance)):
            return [found[1]]
        # An earlier query gave it, and no record holds on to it.
        source = self.source
        known = relations.with_prefixes([*source.related, *noticed.names(source, Kind.RELATION)])
        ends = {path: relations.end_of(source.model, path) for path in known}
        paths: list[Path] = [
            path for path, end in ends.items() if end and isinstance(instance, end)
        ]
        labels = {it._meta.label_lower for it in tables_of(type(instance))}
        is_loose = not paths or labels & {*noticed.names(source, Kind.TABLE)}
        return [*paths, None] if is_loose else paths


def unlisted(source: Source, path: str) -> list[Read]:
    """The read of a path, unless `related` has it or it cannot be followed."""
    known = relations.canonical(source.model, path)
    return [Read(Kind.RELATION, known)] if known and not relations.is_listed(source, known) else []


def as_text(value: object) -> str:
    """The same for a key in a model and in a query, where a UUID may have no dashes."""
    return str(value).replace("-", "")


def instances_around(records: Iterable[object]) -> Iterator[tuple[Model, Path]]:
    """The records and the related instances that they have cached, each with its shortest path."""
    queue: list[tuple[object, Path]] = [(it, "") for it in records]
    seen = set[int]()
    for instance, path in queue:
        if not isinstance(instance, Model) or id(instance) in seen:
            continue
        seen.add(id(instance))
        yield instance, path
        cached = {name: [it] for name, it in instance._state.fields_cache.items()}
        for name, rows in (cached | vars(instance).get("_prefetched_objects_cache", {})).items():
            onward = None if path is None else relations.extend(path, name)
            queue += [(it, onward) for it in rows]


def _value_of(owner: Model, step: Step) -> str | None:
    value = vars(owner).get(step.joins[0].near.attname)
    return None if value is None else as_text(value)


@lru_cache(maxsize=CACHED)
def _reads(
    source: Source,
    sql: str,
    start: Path,
    model: type[Model] | None,
    steps: tuple[Step, ...],
    is_whole: bool,
) -> list[Read]:
    """What a query reads beyond the declaration, if it begins at the end of the path `start`."""
    left, reads = Counter(tables_in(sql)), list[Read]()

    def follow(path: str, step: Step) -> None:
        onward = relations.canonical(source.model, relations.extend(path, step.name))
        if onward and onward.count("__") < LONGEST_PATH:
            left.subtract(it for it in step.tables if left[it] > 0)
            reads.extend(unlisted(source, onward))
            if is_whole and path == start and source.feed.snapshot:
                reads.append(Read(Kind.PREFETCH, onward))
            follow_joins(onward, step.joins[-1].model)

    def follow_joins(path: str, model: type[Model]) -> None:
        for step in relations.steps_from(model):
            is_joined = all(f"{_name(it.near)} = {_name(it.far)}" in sql for it in step.joins)
            if is_joined and all(left[concrete(it.far.model)] > 0 for it in step.joins):
                follow(path, step)

    if start is not None and model:
        for step in steps:
            follow(start, step)
        if not steps:
            reads += unlisted(source, start)
            left.subtract(tables_of(model))
            follow_joins(start, model)
    return reads + [Read(Kind.TABLE, it._meta.label_lower) for it in +left]


@lru_cache(maxsize=CACHED)
def tables_in(sql: str) -> list[type[Model]]:
    """The model of each table that the query names, as often as it does."""
    known = _models_by_table()
    names = [name.replace('"', "").lower() for name in TABLE.findall(sql)]
    found = (known.get(name) or known.get(name.rpartition(".")[2]) for name in names)
    return list(filter(None, found))


@cache
def _models_by_table() -> dict[str, type[Model]]:
    models = sorted(apps.get_models(include_auto_created=True), key=lambda it: it._meta.managed)
    return {
        it._meta.db_table.replace('"', "").lower(): concrete(it)
        for it in models
        if it._meta.app_label not in IGNORED_APPS
    }


@lru_cache(maxsize=CACHED)
def _steps_in(sql: str, model: type[Model]) -> list[Step]:
    """The model's relations by which the query may choose its rows."""
    tables = set(tables_in(sql))
    steps = [
        step
        for step in relations.steps_from(model)
        if _filters_by(sql, step.joins[0].far)
        and all(concrete(it.far.model) in tables for it in step.joins)
    ]
    # A many-to-many field begins with the same join as the relation to its through model.
    longer = {it.joins[0].far for it in steps if it.joins[1:]}
    return [it for it in steps if it.joins[1:] or it.joins[0].far not in longer]


@lru_cache(maxsize=CACHED)
def _is_by_key(sql: str, model: type[Model]) -> bool:
    return any(_filters_by(sql, it._meta.pk_fields[0]) for it in tables_of(model))


def _filters_by(sql: str, field: Any) -> bool:
    comparison = rf"{re.escape(_name(field))}(, [^)]+)?\)? (= \(?%s|IN \(+%s)"
    return bool(re.search(comparison, sql.partition(" WHERE ")[2]))


_whole_reads: dict[tuple[type[Model], str], str] = {}


def _reads_all(sql: str, owner: Any, step: Step) -> bool:
    """Whether the query is the one that `.all()` of the relation makes."""
    if (key := (type(owner), step.name)) not in _whole_reads:
        _whole_reads[key] = attempt(
            lambda: getattr(owner, step.name).all().query.sql_with_params()[0], ""
        )
    return sql == _whole_reads[key]


@lru_cache(maxsize=CACHED)
def _fields_in(sql: str, fields: tuple[Any, ...], is_reload: bool) -> list[Any]:
    """Those that the query names. Selecting a whole row does not count, as they are deferred."""
    tables = tables_in(sql)
    for table in () if is_reload else tables:
        sql = sql.replace(", ".join(map(_name, table._meta.local_concrete_fields)), "")
    return [
        field
        for field in fields
        if concrete(field.model) in tables
        # Django's aliases for a table are such as T3 and U0.
        and (_name(field) in sql or re.search(rf'\b[A-Z]\d+"?\.{re.escape(_column(field))}', sql))
    ]


def _name(field: Any) -> str:
    return f"{connection.ops.quote_name(field.model._meta.db_table)}.{_column(field)}"


def _column(field: Any) -> str:
    return str(connection.ops.quote_name(field.column))
