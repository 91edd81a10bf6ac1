"""What each describe function has been seen to read, beyond what its declaration lists.

The feed's head stores it. Each process keeps a copy, which every batch brings up to date.
"""

from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import orjson

from changes.feeds import Feed, Source, registry
from changes.models import Head

# In `Head.reads`, the state of a read that has its triggers, and of one that waits for them. Any
# other state is the reason why they could not be installed.
FOLLOWED, WAITING = "followed", ""

# By source name and then by `str(Read)`, the read's state.
Stored = dict[str, dict[str, str]]


class Kind(StrEnum):
    # A path, as in `related`.
    RELATION = "relation"
    # A path whose rows are all read, so that they can be fetched in bulk. It needs no trigger.
    PREFETCH = "prefetch"
    # A model's label, a dot, and a field that `fields` leaves out.
    COLUMN = "column"
    # The label of a model that a query reads in a way that no path describes.
    TABLE = "table"


class Read(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Noticed(NamedTuple):
    states: Mapping[Read, str]
    # Those that have triggers.
    followed: frozenset[Read]

    @classmethod
    def of(cls, stored: Mapping[str, str]) -> "Noticed":
        states = {Read(*text.split()): state for text, state in stored.items()}
        return cls(states, frozenset(it for it, state in states.items() if state == FOLLOWED))

    @property
    def unfollowed(self) -> list[Read]:
        return sorted(it for it in self.states.keys() - self.followed if it.kind != Kind.PREFETCH)


NOTHING = Noticed.of({})

_stored: dict[Feed, dict[str, Noticed]] = {}
# What this process has seen and has yet to store.
unsaved = defaultdict[Source, set[Read]](set)


def of(source: Source) -> Noticed:
    return _stored.get(source.feed, {}).get(source.name, NOTHING)


def is_known(source: Source, read: Read) -> bool:
    return read in of(source).states or read in unsaved.get(source, ())


def names(source: Source, kind: Kind) -> list[str]:
    reads = {*of(source).states, *unsaved.get(source, ())}
    return sorted(it.name for it in reads if it.kind == kind)


def note(source: Source, read: Read) -> None:
    if read not in of(source).states:
        unsaved[source].add(read)


def has_unsaved(feed: Feed) -> bool:
    return any(unsaved.get(source) for source in feed.sources)


def use(feed: Feed, json: str | bytes | None) -> None:
    """Take over the value of a head's `reads`."""
    _stored[feed] = _parsed(json)


def load() -> None:
    """Bring this process's copy up to date, for every feed."""
    stored = dict(Head.objects.values_list("feed", "reads"))
    for feed in registry.values():
        use(feed, orjson.dumps(stored.get(feed.name)))


@lru_cache(maxsize=64)
def _parsed(json: str | bytes | None) -> dict[str, Noticed]:
    stored: Stored = orjson.loads(json or "null") or {}
    return {name: Noticed.of(states) for name, states in stored.items()}
