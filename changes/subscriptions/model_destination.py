"""A copy in one of the project's models. The record's id is the row's primary key.

The checkpoint is in the default database, and commits with the rows or after them. A rebuild keeps
its pages there too, and then writes them to the table in one transaction.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import permutations
from operator import itemgetter
from typing import Any, Self

from django import db
from django.core.exceptions import ValidationError
from django.db import connections, router, transaction
from django.db.models import DO_NOTHING, ManyToOneRel, Model, QuerySet

from changes.client import (
    Checkpoint,
    Conflict,
    Destination,
    Record,
    Refused,
    Unavailable,
    exact_json,
)
from changes.client.last_states import LastStates
from changes.errors import Refusal
from changes.feeds import Source, concrete
from changes.subscriptions.declarations import declared
from changes.subscriptions.functions import close_broken_connections
from changes.subscriptions.leases import late_locking
from changes.subscriptions.model_rows import OF_A_VALUE, Misfit, Rows
from changes.subscriptions.models import FailedDelivery, ModelCopy, StagedPage
from changes.utils.chunks import chunks, in_chunks
from changes.utils.ids import digest
from changes.utils.json import to_exact_json
from changes.utils.query_caches import uncached

ROWS_AT_ONCE = 2000
# What a record's values can cause, in the conversion, the driver or the database.
OF_A_RECORD = (*OF_A_VALUE, db.DataError, db.IntegrityError)

Write = Callable[[Sequence[Record]], None]


class ModelDestination(Destination):
    def __init__(self, subscription: str, rows: Rows, type: str) -> None:
        self.subscription, self.rows, self.type = subscription, rows, type
        self.model, self.label = rows.model, rows.model._meta.label

    @classmethod
    def of(cls, subscription: str, model: type[Model], sources: Sequence[Source]) -> Self:
        if len(sources) != 1:
            raise Refusal(
                "A model holds one source's records. Publish that first, and name it as model=."
            )
        if concrete(model) is concrete(sources[0].model):
            raise Refusal(f"{model.__name__} cannot be a copy of itself.")
        if model._meta.abstract or concrete(model)._meta.parents or not model._meta.pk.column:
            raise Refusal(f"{model.__name__} needs one table, and one column as its primary key.")
        copies = [it.target for it in declared.values() if isinstance(it.destination, cls)]
        for one, other in permutations([model, *copies], 2):
            for it in list[Any](one._meta.concrete_fields):
                if it.related_model is other and it.remote_field.on_delete is not DO_NOTHING:
                    raise Refusal(
                        f"{it} leads to another mirror's table, whose deletions would change this"
                        " one. Give it on_delete=DO_NOTHING and db_constraint=False."
                    )
        return cls(subscription, Rows.of(model, sources[0]), sources[0].name)

    def __str__(self) -> str:
        return self.label

    @property
    def table(self) -> QuerySet[Any]:
        return uncached(self.model._base_manager.using(router.db_for_write(self.model)).order_by())

    def load(self) -> Checkpoint | None:
        with _outages():
            # Read again if it looks changed, since another worker may have committed in between.
            for _ in range(2):
                stored = self._stored(ModelCopy.objects.filter(pk=self.label).first())
                if not stored or stored.is_intact:
                    break
            return stored

    def apply(self, records: Sequence[Record], checkpoint: Checkpoint) -> None:
        if not checkpoint.is_rebuilding:
            return self._commit(checkpoint, lambda write: write(records), records[-1:])
        pairs = [[it.id] if it.is_deleted else [it.id, it.data] for it in records]
        with self._locked(checkpoint) as copy:
            StagedPage.objects.create(label=self.label, records=exact_json.dumps(pairs).decode())
            copy.update(checkpoint=checkpoint.to_json())

    def begin_rebuild(self, checkpoint: Checkpoint) -> None:
        with _outages(), late_locking(self.subscription):
            values = {"checkpoint": checkpoint.to_json(), "sample": []}
            ModelCopy.objects.bulk_create(
                [ModelCopy(self.label, **values)],
                update_conflicts=True,
                update_fields=list(values),
                unique_fields=["label"],
            )
            self._pages.delete()

    def finish_rebuild(self, checkpoint: Checkpoint) -> None:
        def write_all(write: Write) -> None:
            kept = self._set_aside()
            # Deletions first, since one may free a value that a unique index needs.
            for rows in self._in_chunks():
                gone = [id for (key,) in rows if (id := str(key)) not in staged]
                write([Record(self.type, id, is_deleted=True) for id in gone if id not in kept])
            for records in chunks(self._read(staged), ROWS_AT_ONCE):
                write(records)
            self._pages.delete()

        with _outages(), closing(self._staged()) as staged:
            self._commit(checkpoint, write_all, ())

    def records(self) -> Iterator[Record]:
        with _outages():
            if (stored := self.load()) and stored.is_rebuilding:
                with closing(self._staged()) as staged:
                    yield from self._read(staged)
                return
            for rows in self._in_chunks(*self.rows.names):
                yield from (Record(self.type, str(it[0]), self._data(it[1:])) for it in rows)

    def is_equal(self, stored: str, given: str) -> bool:
        try:
            return self.rows.is_equal(exact_json.loads(stored), exact_json.loads(given))
        except OF_A_RECORD:
            return False

    @property
    def _pages(self) -> QuerySet[StagedPage]:
        return StagedPage.objects.filter(label=self.label)

    @property
    def _constrained(self) -> set[str]:
        """The tables whose foreign keys a write can break."""
        return {self.model._meta.db_table} | {
            it.field.model._meta.db_table
            for it in list[Any](self.model._meta.get_fields(include_hidden=True))
            if isinstance(it, ManyToOneRel) and it.on_delete is DO_NOTHING
            if router.allow_migrate_model(self.table.db, it.field.model)
            if it.field.model._meta.managed
        }

    def _data(self, row: tuple[Any, ...]) -> Any:
        return exact_json.loads(to_exact_json(self.rows.data(row)))

    def _staged(self) -> LastStates:
        staged = LastStates()
        for page in self._each_page():
            staged.add(page)
        return staged

    def _each_page(self) -> Iterator[list[Any]]:
        for id in list(self._pages.order_by("pk").values_list("pk", flat=True)):
            texts = self._pages.filter(pk=id).values_list("records", flat=True)
            yield from map(exact_json.loads, texts)

    def _set_aside(self) -> set[str]:
        """The refused records that the mirror has taken out of this rebuild.

        Their rows stay until a retry succeeds, since they may hold the project's own values.
        """
        rows = FailedDelivery.objects.filter(subscription_id=self.subscription)
        if not (failed := set(rows.values_list("record_id", flat=True))):
            return failed
        return failed.intersection(
            id for page in self._each_page() for id, *data in page if not data
        )

    def _read(self, staged: LastStates) -> Iterator[Record]:
        return (Record(self.type, id, data) for id, data in staged)

    def _in_chunks(self, *names: str) -> Iterator[list[Any]]:
        """The table's rows, each beginning with its key."""
        return in_chunks(self.table.values_list("pk", *names), itemgetter(0))

    def _stored(self, copy: ModelCopy | None) -> Checkpoint | None:
        if not copy:
            return None
        is_intact = all(self._digest(id) == expected for id, expected in copy.sample)
        return replace(Checkpoint.from_json(copy.checkpoint), is_intact=is_intact)

    def _digest(self, id: str) -> str:
        """Of a sample row, which differs if the table has been emptied or restored."""
        rows = self.table.filter(pk=self.rows.key.to_python(id)).values_list("pk", *self.rows.names)
        return digest([self._data(it[1:]) for it in rows])

    @contextmanager
    def _locked(self, checkpoint: Checkpoint) -> Iterator[QuerySet[ModelCopy]]:
        with _outages(), late_locking(self.subscription):
            copy = ModelCopy.objects.filter(pk=self.label)
            if not copy.update(label=self.label):
                raise Conflict("The copy has been dropped.")
            checkpoint.must_follow(self._stored(copy.get()))
            yield copy

    def _commit(
        self, checkpoint: Checkpoint, action: Callable[[Write], None], last: Iterable[Record]
    ) -> None:
        """Run `action` with whole batches or, if a record is refused, with one at a time."""
        reasons: dict[tuple[str, str], str] = {}

        def write_each(records: Sequence[Record]) -> None:
            try:
                with transaction.atomic(self.table.db):
                    self._write(records)
                    connections[self.table.db].check_constraints(self._constrained)
            except OF_A_RECORD as error:
                if half := len(records) // 2:
                    write_each(records[:half])
                    write_each(records[half:])
                else:
                    reasons[records[0].key] = _cause(error)

        def attempt(write: Write) -> None:
            with self._locked(checkpoint) as copy, transaction.atomic(self.table.db):
                action(write)
                if reasons:
                    raise Refused(reasons)
                first = self.table.order_by("pk").values_list("pk", flat=True)[:1]
                ids = [*map(str, first), *(it.id for it in last if self._is_key(it.id))]
                sample = [[id, self._digest(id)] for id in ids]
                copy.update(checkpoint=checkpoint.to_json(), sample=sample)

        try:
            attempt(self._write)
        except OF_A_RECORD:
            attempt(write_each)

    def _write(self, records: Sequence[Record]) -> None:
        key, values = self.rows.key, self.rows.values
        if gone := [
            key.to_python(it.id) for it in records if it.is_deleted and self._is_key(it.id)
        ]:
            self.table.filter(pk__in=gone).delete()
        given = {key.to_python(it.id): values(it.data) for it in records if not it.is_deleted}
        rows = [self.model(pk=pk, **it) for pk, it in given.items()]
        try:
            self._upsert(rows)
        except db.OperationalError as error:
            # PostgreSQL's class 54 is for a value that is too large, as for an index.
            if not str(getattr(error.__cause__, "sqlstate", "")).startswith("54"):
                raise
            raise db.DataError(*error.args) from error
        # `bulk_create` has given these the present time.
        for name in self.rows.stamped:
            stamps = [
                self.model(pk=pk, **{name: it[name]}) for pk, it in given.items() if name in it
            ]
            self.table.bulk_update(stamps, [name], batch_size=200)

    def _upsert(self, rows: list[Model]) -> None:
        every, filled = self.model._meta.concrete_fields, self.rows.fields
        updated = [
            it.name
            for it in every
            if getattr(it, "auto_now", False) or (it in filled and it.name not in self.rows.stamped)
        ]
        if updated:
            options: dict[str, Any] = {
                "update_fields": updated,
                "unique_fields": [self.rows.key.name],
            }
            self.table.bulk_create(rows, update_conflicts=True, **options)
        else:
            # `ignore_conflicts` would also drop a row that another constraint refuses.
            there = self.table.filter(pk__in=[it.pk for it in rows]).values_list("pk", flat=True)
            keys = set(there)
            self.table.bulk_create(it for it in rows if it.pk not in keys)

    def _is_key(self, id: str) -> bool:
        try:
            return "\0" not in id and self.rows.key.to_python(id) is not None
        except ValidationError:
            return False


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (db.OperationalError, db.InterfaceError) as error:
        close_broken_connections()
        raise Unavailable(f"Cannot use the database: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """Without the value, which a database gives on later lines and a field in its message."""
    if isinstance(error, db.Error):
        return str(error).partition("\n")[0]
    field, cause = (error, error.__cause__) if isinstance(error, Misfit) else ("its field", error)
    return f"A value does not fit {field} ({getattr(cause, 'code', None) or type(cause).__name__})"
