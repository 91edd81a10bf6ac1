"""Finds notes by their tokens, a block at a time, and stops when no other block can matter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Coalesce

from changes.backends import backend
from changes.utils import sql
from changes.utils.among import AmongIntegers
from notes.models import PUBLISHED, Note, SearchBlock
from notes.search import status
from notes.search.backends import store

# A note's time and key, by which lists are ordered.
Place = tuple[datetime, int]
LOCK_SECONDS = 5


@contextmanager
def searching() -> Iterator[status.Status]:
    """Search and read the notes in this, so that no withdrawal or rebuild comes in between."""
    with backend.transactions.short_snapshot(LOCK_SECONDS, sql.IDLE_SECONDS):
        yield status.read()


def newest(
    among: QuerySet[Note], tokens: Sequence[str], most: int, after: Note | None = None
) -> QuerySet[Note]:
    """The first `most` published notes that follow `after` and have every token."""
    blocks = sorted(_blocks(tokens), key=_newest_place, reverse=True)
    if after:
        end = (after.created_at, after.pk)
        blocks = [it for it in blocks if (it.oldest_at, it.key_range[0]) < end]
    found: list[Place] = []
    keys: list[int] = []
    for block in blocks:
        if len(found) == most and _newest_place(block) < found[-1]:
            break
        keys += store.matches(block, tokens)
        if keys and (len(found) + len(keys) >= most or block is blocks[-1]):
            found = sorted(found + _newest_of(keys, most, after), reverse=True)[:most]
            keys = []
    return _with_keys(among, [key for _, key in found]).order_by("-created_at", "-pk")


def last_stored(among: QuerySet[Note], tokens: Sequence[str], most: int) -> list[int]:
    """The highest `most` keys of published notes of `among` that have every token."""
    found: list[int] = []
    for block in _blocks(tokens):
        if len(found) >= most:
            break
        if keys := store.matches(block, tokens):
            # With a narrow filter, every block is read, and a range costs less than a long list.
            notes = among.filter(PUBLISHED, pk__range=(min(keys), max(keys))).order_by()
            found += set(keys).intersection(notes.values_list("pk", flat=True))
    return sorted(found, reverse=True)[:most]


def _blocks(tokens: Sequence[str]) -> list[SearchBlock]:
    return list(SearchBlock.objects.exclude(newest_at=None).order_by("-number")) if tokens else []


def _newest_place(block: SearchBlock) -> Place:
    assert block.newest_at
    return block.newest_at, block.key_range[1]


def _with_keys(among: QuerySet[Note], keys: list[int]) -> QuerySet[Note]:
    return among.filter(AmongIntegers(F("pk"), keys))


def _newest_of(keys: list[int], most: int, after: Note | None) -> list[Place]:
    # No index has this expression, so the database looks the keys up and does not scan by time.
    notes = _with_keys(Note.objects.all(), keys).alias(at=Coalesce("created_at", "created_at"))
    if after:
        notes = notes.filter(Q(at__lt=after.created_at) | Q(at=after.created_at, pk__lt=after.pk))
    return list(
        notes.filter(PUBLISHED).order_by("-at", "-pk").values_list("created_at", "pk")[:most]
    )
