"""Keeps take-backs, such as a withdrawal or a replaced key, in force after a restore.

Actions record each take-back in the database, and each host copies it to its state.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import Exists, Expression, Model, OuterRef, Q, QuerySet

from changes.models import TakeBack
from changes.recovery import journal, state
from changes.recovery.journal import Entry
from changes.utils.among import among
from changes.utils.chunks import chunks

logger = logging.getLogger(__name__)

# The name of a kind, and a record's key.
Subject = tuple[str, str]

registry: dict[str, "Kind"] = {}


@dataclass(frozen=True)
class Kind:
    """One kind of take-back. After a restore, kinds are repeated in the order they were defined."""

    # The name is stored, so it must not change.
    name: str
    # As in "the {noun} of ID".
    noun: str
    model: type[Model]
    key: str
    # Matches the records that still have something to take back.
    exposed: Q
    # Repeats the take-back on an exposed record. It also gets the record as it was before the
    # restore, if that is known.
    repeat: Callable[..., object]
    # Matches the records that have had the take-back. With `field`, those that hold a new value.
    taken: Q
    # The field that holds what is replaced.
    field: str | None = None
    # Whether the same key in another node's database is another record.
    is_local: bool = False
    # What `key` is computed from, if it is not a field.
    key_expression: Expression | None = None
    # Names a record for people, if its key does not.
    caption: Callable[[Any], str] | None = None

    def __post_init__(self) -> None:
        registry[self.name] = self

    def records(self, using: str = DEFAULT_DB_ALIAS) -> QuerySet[Any]:
        rows = self.model._base_manager.using(using)
        return rows.annotate(**{self.key: self.key_expression}) if self.key_expression else rows

    def exposed_records(self, keys: list[str], using: str = DEFAULT_DB_ALIAS) -> Iterator[Model]:
        """Yield exposed records, read one by one: an earlier take-back may cover a later one."""
        records = self.records(using).filter(self.exposed)
        for pk in list(records.filter(**{f"{self.key}__in": keys}).values_list("pk", flat=True)):
            yield from records.filter(pk=pk)

    def name_of(self, record: Model) -> str:
        return self.caption(record) if self.caption else str(getattr(record, self.key))


def note(kind: str, records: Iterable[object]) -> None:
    """Record a take-back of each record. Call this in the transaction that takes it back."""
    _store([TakeBack(kind=kind, record=str(id)) for id in records])


def confirm(kind: str, record: object) -> None:
    """Make sure the journal has a take-back before confirming it: a first try may have crashed."""
    if state.store():
        entries = list(map(Entry.of, standing().filter(kind=kind, record=str(record))))
        with suppress(state.Unreachable):
            journal.append_on_commit(journal.lacking(journal.origin(), entries))


def reverse(kind: str, record: object) -> None:
    """Reverse a record's take-backs. Call this in the transaction that gives it again."""
    cancel(map(Entry.of, standing().filter(kind=kind, record=str(record))))


def cancel(entries: Iterable[Entry]) -> None:
    """Reverse these entries. Each reversal names its entry, so hosts may replay in any order."""
    _store([TakeBack(kind=e.kind, record=e.record, reverses=e.token) for e in entries])


def _store(rows: list[TakeBack]) -> None:
    journal.append_on_commit(list(map(Entry.of, TakeBack.objects.bulk_create(rows))))


def standing(using: str = DEFAULT_DB_ALIAS) -> QuerySet[TakeBack]:
    rows = TakeBack.objects.using(using)
    same = rows.filter(kind=OuterRef("kind"), record=OuterRef("record"))
    return rows.filter(~Exists(same.filter(reverses=OuterRef("token"))), reverses="")


def missing(entries: Iterable[Entry], using: str = DEFAULT_DB_ALIAS) -> list[Entry]:
    """The entries that the database lacks, in order and without duplicates."""
    held = TakeBack.objects.using(using).values_list("token", flat=True)
    found: dict[str, Entry] = {}
    for chunk in chunks(entries):
        there = set(held.filter(among("token", (entry.token for entry in chunk))))
        found |= {entry.token: entry for entry in chunk if entry.token not in there}
    return sorted(found.values())


class Loss:
    """The entries that a restored database lacks, and the take-backs that must be repeated."""

    def __init__(self, entries: list[Entry], using: str = DEFAULT_DB_ALIAS) -> None:
        self.entries = entries
        cancelled = {entry.reverses for entry in entries if entry.reverses}
        # The restore undid these reversals, so their take-backs are in force again.
        self.renewed: set[Subject] = {
            subject
            for chunk in chunks(cancelled)
            for subject in standing(using).filter(token__in=chunk).values_list("kind", "record")
        }
        held = TakeBack.objects.using(using).exclude(reverses="")
        cancelled.update(held.values_list("reverses", flat=True))
        self.standing = [e for e in entries if not e.reverses and e.token not in cancelled]
        self.subjects = {entry.subject for entry in self.standing}

    def adopt(self) -> None:
        """Store the lost entries, so that no other host carries them over again."""
        for chunk in chunks(self.entries):
            TakeBack.objects.bulk_create(TakeBack(**e._asdict() | {"id": None}) for e in chunk)
        _store([TakeBack(kind=kind, record=id) for kind, id in sorted(self.renewed)])


def exposed(subjects: set[Subject], using: str = DEFAULT_DB_ALIAS) -> Iterator[tuple[Kind, Model]]:
    for kind in registry.values():
        for chunk in chunks(sorted(id for name, id in subjects if name == kind.name)):
            yield from ((kind, record) for record in kind.exposed_records(chunk, using))


def carry_over(lost: list[Entry]) -> None:
    """Repeat the take-backs that a restore undid. Call it with the heads locked."""
    loss = Loss(lost)
    loss.adopt()
    for kind, record in exposed(loss.subjects):
        kind.repeat(record, None)
        logger.warning("Carried over the %s of %r.", kind.noun, kind.name_of(record))


def uphold(kind: str, records: Collection[str]) -> None:
    """Repeat the take-backs of records that a restore lost and that were just stored again."""
    if records:
        noted = standing().filter(among("record", records), kind=kind)
        for found, record in exposed(set(noted.values_list("kind", "record"))):
            found.repeat(record, None)
