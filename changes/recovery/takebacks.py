"""What was taken back, such as a withdrawal or a leaked key, outlives a restore.

Actions note it in the database, and each host copies those notes to its state folder.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.models import Model, Q

from changes.models import TakeBack
from changes.recovery import journal
from changes.recovery.journal import Entry
from changes.utils.among import among
from changes.utils.chunks import chunks

logger = logging.getLogger(__name__)

registry: dict[str, "Kind"] = {}


@dataclass(frozen=True)
class Kind:
    """One way of taking something back. Kinds are carried over in the order of their making."""

    # Stored, so it cannot change.
    name: str
    # As in "the {noun} of ID".
    noun: str
    model: type[Model]
    key: str
    # The records that have something to lose.
    exposed: Q
    # Takes it back from one of those again. It also gets the record as it was before the restore,
    # if that is known.
    repeat: Callable[..., object]
    # How a record looks afterwards or, for something that is replaced, the field that holds it.
    taken: Q | None = None
    field: str | None = None
    # Whether the same key in another node's database is another record.
    is_local: bool = False

    def __post_init__(self) -> None:
        registry[self.name] = self


def note(kind: str, records: Iterable[object], *, is_reversal: bool = False) -> None:
    """Call it in the transaction that takes something back, or gives it again."""
    rows = [TakeBack(kind=kind, record=str(id), is_reversal=is_reversal) for id in records]
    if rows:
        TakeBack.objects.bulk_create(rows)
        # At once, since no server may be running to copy it.
        transaction.on_commit(lambda: journal.append(map(Entry.of, rows)), robust=True)


def missing(entries: Iterable[Entry], using: str = DEFAULT_DB_ALIAS) -> list[Entry]:
    """Those that a database lacks, once each and in order."""
    held = TakeBack.objects.using(using).values_list("token", flat=True)
    found: dict[str, Entry] = {}
    for chunk in chunks(entries):
        there = set(held.filter(among("token", (entry.token for entry in chunk))))
        found |= {entry.token: entry for entry in chunk if entry.token not in there}
    return sorted(found.values())


def standing(entries: Iterable[Entry]) -> set[tuple[str, str]]:
    """The kind and record of each that no later entry has reversed."""
    last = {(entry.kind, entry.record): entry for entry in entries}
    return {subject for subject, entry in last.items() if not entry.is_reversal}


def adopt(entries: Iterable[Entry]) -> None:
    """Store them, so that no other host carries them over again."""
    for chunk in chunks(entries):
        TakeBack.objects.bulk_create(TakeBack(**entry._asdict() | {"id": None}) for entry in chunk)


def exposed(
    subjects: set[tuple[str, str]], using: str = DEFAULT_DB_ALIAS
) -> Iterator[tuple[Kind, Model]]:
    """Each record is read when its turn comes, since an earlier one may have taken it along."""
    for kind in registry.values():
        records = kind.model._base_manager.using(using).filter(kind.exposed)
        for chunk in chunks(sorted(id for name, id in subjects if name == kind.name)):
            for pk in list(
                records.filter(**{f"{kind.key}__in": chunk}).values_list("pk", flat=True)
            ):
                yield from ((kind, record) for record in records.filter(pk=pk))


def carry_over(lost: list[Entry]) -> None:
    """From ids alone. Call it with the heads locked."""
    adopt(lost)
    for kind, record in exposed(standing(lost)):
        kind.repeat(record, None)
        logger.warning("Carried over the %s of %r.", kind.noun, getattr(record, kind.key))
