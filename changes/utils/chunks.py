from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice
from operator import attrgetter
from typing import Any, TypeVar

from django.db.models import QuerySet

T = TypeVar("T")

CHUNK = 1000
# A progress callback, called with the size of each finished chunk.
Advance = Callable[[int], None]


def chunks(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def in_chunks(
    rows: QuerySet[Any, Any], key: Callable[[Any], Any] = attrgetter("pk")
) -> Iterator[list[Any]]:
    """Yield rows in chunks by primary key, with no cursor or transaction open between chunks."""
    remaining = rows = rows.order_by("pk")
    while chunk := list(remaining[:CHUNK]):
        yield chunk
        remaining = rows.filter(pk__gt=key(chunk[-1]))


def fitting(sizes: Iterable[int], most: int) -> int:
    """How many of the first items fit, but at least one."""
    return max(1, sum(total <= most for total in accumulate(sizes)))
