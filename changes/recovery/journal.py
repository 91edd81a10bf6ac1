"""A host's copy of the take-backs: a text that is only added to, with a line of JSON for each."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import orjson
from django.db import transaction

from changes.models import TakeBack
from changes.recovery import state
from changes.utils import sql

logger = logging.getLogger(__name__)

# How much of its end `only_tail` reads. It is longer than any line.
TAIL_BYTES = 8192


class Entry(NamedTuple):
    id: int
    token: str
    kind: str
    record: str
    reverses: str

    @property
    def subject(self) -> tuple[str, str]:
        return self.kind, self.record

    @classmethod
    def of(cls, row: TakeBack) -> "Entry":
        return cls(*(getattr(row, name) for name in cls._fields))


def origin() -> str:
    """The first epoch's token. It names the state, so another database is not seen as restored."""
    return str(sql.run("SELECT token FROM changes_epoch ORDER BY id LIMIT 1")[0][0])


def name_of(origin: str) -> str:
    return f"{origin}.takebacks"


def append_on_commit(entries: list[Entry]) -> None:
    """Append to the journal after the commit. No server may be running to copy the entries."""
    if entries and state.store():
        # Read now: after the commit the database may be unreachable.
        name = origin()
        transaction.on_commit(lambda: _try_to_append(name, entries))


def _try_to_append(origin: str, entries: list[Entry]) -> None:
    try:
        append(origin, entries)
    except OSError as error:
        logger.error("Cannot save take-backs in %s. Upkeep tries again: %s", state.store(), error)


def lacking(origin: str, entries: list[Entry]) -> list[Entry]:
    """The entries not in it. For a few, only the end is searched: a duplicate is harmless."""
    unwritten = set(entries)
    if unwritten:
        unwritten.difference_update(read(origin, only_tail=len(entries) < 50))
    return sorted(unwritten)


def append(origin: str, entries: Iterable[Entry]) -> None:
    # Put the newline first, so that a line cut short by a crash does not spoil the next.
    lines = b"".join(b"\n" + orjson.dumps(tuple(entry)) for entry in entries)
    if store := state.store():
        store.append(name_of(origin), lines)


def read(origin: str, *, only_tail: bool = False) -> Iterator[Entry]:
    store = state.store()
    for line in store.lines(name_of(origin), -TAIL_BYTES * only_tail) if store else ():
        try:
            entry = Entry(*orjson.loads(line))
        except (ValueError, TypeError):
            continue
        yield entry
