"""A host's copy of the take-backs: a file that is only added to, with a line of JSON for each."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson
from django.db import transaction

from changes.conf import conf
from changes.models import Epoch, TakeBack

# How much of the file's end `only_tail` reads. It is longer than any line.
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
    """The first epoch's token. It names the files, so another database is not seen as restored."""
    return Epoch.objects.earliest().token


def path_of(origin: str) -> Path:
    assert conf.STATE_DIR
    return Path(conf.STATE_DIR, f"{origin}.takebacks")


def append_on_commit(entries: list[Entry]) -> None:
    """Append to the journal after the commit. No server may be running to copy the entries."""
    if entries and conf.STATE_DIR:
        # Read now: after the commit the database may be unreachable.
        name = origin()
        transaction.on_commit(lambda: append(name, entries), robust=True)


def lacking(origin: str, entries: list[Entry]) -> list[Entry]:
    """The entries not in the file. For a few, only the end is searched: a duplicate is harmless."""
    unwritten = set(entries)
    if unwritten:
        unwritten.difference_update(read(origin, only_tail=len(entries) < 50))
    return sorted(unwritten)


def append(origin: str, entries: Iterable[Entry]) -> None:
    # Put the newline first, so that a line cut short by a crash does not spoil the next.
    lines = b"".join(b"\n" + orjson.dumps(tuple(entry)) for entry in entries)
    path = path_of(origin)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def read(origin: str, *, only_tail: bool = False) -> Iterator[Entry]:
    with suppress(FileNotFoundError), path_of(origin).open("rb") as file:
        if only_tail:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in file:
            try:
                entry = Entry(*orjson.loads(line))
            except (ValueError, TypeError):
                continue
            yield entry
