"""Follows a related row to the records that it is part of, a slice at a time if they are many.

The remainder goes to the end of the outbox as one row, so other writes wait for one slice at most.
A record that is linked or unlinked meanwhile has a write of its own.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson
from django.db import DEFAULT_DB_ALIAS
from django.db.models import F

from changes.capture import keys
from changes.capture.keys import Key
from changes.capture.outbox import Operation, Request, Write
from changes.capture.tables import Capture, Hop
from changes.utils.attempts import attempt

# If a table's writes in one batch reach more rows than this, they are followed in slices.
MOST_TOUCHED, SLICE = 3000, 250
# A value that reaches many rows gets a remainder of its own, so that other values need not wait for
# it. After this many searches for such values, all the rest share one remainder.
MOST_TRIES = 3

# The indexes of the first and the last write that lead to a row.
Span = tuple[int, int]
Reached = dict[Key, Span]


class Remainder(NamedTuple):
    """Rows that are still to be followed: those of one hop that have these values."""

    link: str
    step: int
    values: tuple[str, ...]
    # The row id of the last row that was followed. None before the first slice.
    after: str | None = None

    @classmethod
    def of(cls, write: Write) -> "Remainder":
        step, values, after = orjson.loads(write.new_image)
        return cls(write.link, step, tuple(values), after)

    def as_request(self, cause: Write | None) -> Request:
        image = orjson.dumps(self[1:]).decode()
        return Request(Operation.FAN_OUT, "", link=self.link, image=image, cause=cause)


class Row(NamedTuple):
    """A row of a hop's table."""

    value: Any
    key: Key
    # The value for the next hop or, after the last, the record's key.
    onward: Key


def follow(
    capture: Capture, reached: Reached, first_step: int = 0, most: int = 0
) -> tuple[Reached, list[Remainder]]:
    """The keys of the records that `reached` leads to, and remainders for what did not fit."""
    most, remainders = most or MOST_TOUCHED, list[Remainder]()
    for step, hop in enumerate(capture.hops[first_step:], first_step):
        reached, tries = _converted(hop, reached), 0
        while len(rows := _rows(hop, reached, most + 1)) > most:
            counts = Counter((row.value,) for row in rows)
            large = [[value] for value in reached if counts[value] > SLICE]
            tries += 1
            for group in large if large and tries <= MOST_TRIES else [list(reached)]:
                texts = sorted(keys.as_text(hop.by, value) for (value,) in group)
                remainders.append(Remainder(capture.link, step, tuple(texts)))
                for value in group:
                    del reached[value]
        reached = _onward(rows, reached)
    return reached, remainders


def follow_slice(
    capture: Capture, remainder: Remainder, index: int
) -> tuple[Reached, list[Remainder]]:
    """Like `follow`, for the write at `index` that holds this remainder."""
    hop = capture.hops[remainder.step]
    reached = _converted(hop, {(text,): (index, index) for text in remainder.values})
    after = None if remainder.after is None else keys.parse(hop.model, remainder.after)
    rows = _rows(hop, reached, SLICE, after)
    touched, remainders = follow(capture, _onward(rows, reached), remainder.step + 1, SLICE)
    if len(rows) == SLICE:
        remainders.append(remainder._replace(after=keys.row_id(hop.model, rows[-1].key)))
    return touched, remainders


def whose_turn(remainders: Iterable[Remainder]) -> Remainder:
    """The next remainder to follow. A second pass over the same rows waits for the first to end.

    Waiting passes are equal and merge, so a row that changes often has two passes at most.
    """
    waiting = list(remainders)
    begun = {it._replace(after=None) for it in waiting if it.after is not None}
    return next(it for it in waiting if it not in begun)


def widen(spans: Reached, key: Key, span: Span) -> None:
    first, last = spans.get(key, span)
    spans[key] = min(first, span[0]), max(last, span[1])


def _converted(hop: Hop, reached: Mapping[Key, Span]) -> Reached:
    """The values in the type of the hop's field, without those that cannot be converted.

    A generic relation may hold ids as text, and SQLite lets a column hold anything.
    """
    found: Reached = {}
    for (value,), span in reached.items():
        if (converted := attempt(partial(hop.by.to_python, value), None)) is not None:
            widen(found, (converted,), span)
    return found


def _rows(hop: Hop, reached: Reached, most: int, after: Key | None = None) -> list[Row]:
    if not reached:
        return []
    rows = hop.model._base_manager.using(DEFAULT_DB_ALIAS).order_by(*keys.columns(hop.model))
    rows = rows.filter(**{f"{hop.by.attname}__in": [value for (value,) in reached]})
    if hop.generic:
        rows = rows.filter(**{f"{hop.generic.field.name}__in": hop.generic.content_types()})
    size = len(own := keys.columns(hop.model))
    names = [hop.by.attname, *own, *([hop.onward.attname] if hop.onward else own)]
    found = (keys.after(rows, after) if after else rows).values_list(*map(F, names))[:most]
    return [Row(row[0], row[1 : size + 1], row[size + 1 :]) for row in found]


def _onward(rows: Sequence[Row], reached: Reached) -> Reached:
    following: Reached = {}
    any_span = min(reached.values(), default=(0, 0))
    for row in rows:
        # A column that ignores case may match a value that Python finds different.
        widen(following, row.onward, reached.get((row.value,), any_span))
    return following
