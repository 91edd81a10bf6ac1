"""Finds the records that outbox rows are about, through related tables if need be."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import F, QuerySet

from changes.capture import images, keys
from changes.capture.keys import Key
from changes.capture.outbox import Operation, Request, Write
from changes.capture.tables import Capture, Hop, captures
from changes.feeds import Source
from changes.pipeline.describing import attempt
from changes.pipeline.loading import Indexed
from changes.utils.chunks import CHUNK

# If a table's writes in one batch touch more records than this, those wait for later batches.
MOST_TOUCHED = 3000
# The indexes of the first and the last write that lead to a row.
Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Touch:
    """One write bears on one record."""

    index: int
    write: Write
    row_id: str
    # None if a migration has changed the key's type, so that no record has this row id any more.
    key: Key | None
    operation: str
    # For `previous`: the values that the write replaced.
    old: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Traced:
    """The records that some writes touch, and requests for those that a batch has no room for."""

    touches: Sequence[Touch] = ()
    overflow: Sequence[tuple[int, Iterator[Request]]] = ()
    # False if some write could not be traced to its records.
    is_traced: bool = False


def trace(source: Source, writes: Sequence[Indexed]) -> Traced:
    by_link = defaultdict(list)
    for index, write in writes:
        by_link[write.link].append((index, write))
    parts = []
    for link, group in sorted(by_link.items()):
        if not (capture := captures(source).get(link)):
            parts.append(Traced())
        elif link:
            parts.append(attempt(partial(_trace_related, capture, group), Traced()))
        else:
            parts.append(_trace_own(capture, group))
    return Traced(
        [touch for part in parts for touch in part.touches],
        [requests for part in parts for requests in part.overflow],
        all(part.is_traced for part in parts),
    )


def _trace_own(capture: Capture, writes: Sequence[Indexed]) -> Traced:
    model, olds = capture.source.model, _old_values(capture, writes)
    imaged = [(n, w, image) for n, w in writes if (image := w.new_image or w.old_image)]
    from_images = dict(_columns(capture, imaged, capture.key_fields))
    touches = []
    for n, write in writes:
        key = from_images[n] if n in from_images else keys.parse(model, write.row_key)
        if key or write.operation == Operation.COMPARE:
            row_id = keys.row_id(model, key) if key else write.row_key
            touches.append(Touch(n, write, row_id, key, write.operation, olds.get(n, {})))
    return Traced(touches, is_traced=len(touches) == len(writes))


def _trace_related(capture: Capture, writes: Sequence[Indexed]) -> Traced:
    model, by_index = capture.source.model, dict(writes)
    imaged = [(n, w, image) for n, w in writes for image in (w.old_image, w.new_image) if image]
    found = _columns(capture, imaged, [capture.anchor])
    is_traced = all(value for _, value in found) and len(dict(found)) == len(writes)
    anchors: dict[Key, Span] = {}
    for index, value in found:
        # SQLite lets another program store a foreign key that is no key at all.
        if value and attempt(partial(capture.anchor.get_prep_value, value[0]), None) is not None:
            _widen(anchors, value, (index, index))
    if (touched := _follow(capture, anchors)) is None:
        return Traced((), [(writes[0][0], _request_all(capture, anchors))], is_traced)
    olds = _old_values(capture, writes) if capture.is_parent else {}
    touches = [
        Touch(n, by_index[n], keys.row_id(model, key), key, Operation.UPDATE, olds.get(n, {}))
        for key, span in touched.items()
        for n in set(span)
    ]
    return Traced(touches, is_traced=is_traced)


def _follow(capture: Capture, anchors: Mapping[Key, Span]) -> Mapping[Key, Span] | None:
    """The key of each record that the anchors lead to, or None if there are too many."""
    reached, any_span = anchors, min(anchors.values(), default=(0, 0))
    for step, hop in enumerate(capture.hops, 1):
        onward = keys.columns(capture.source.model) if step == len(capture.hops) else [hop[2]]
        rows = _joined(hop, [value for (value,) in reached]).order_by(*onward)
        joined = list(rows.values_list(F(hop[1]), *onward)[: MOST_TOUCHED + 1])
        if len(joined) > MOST_TOUCHED:
            return None
        following: dict[Key, Span] = {}
        for value, *key in joined:
            # A column that ignores case may match a value that Python finds different.
            _widen(following, tuple(key), reached.get((value,), any_span))
        reached = following
    return reached


def _widen(spans: dict[Key, Span], key: Key, span: Span) -> None:
    first, last = spans.get(key, span)
    spans[key] = min(first, span[0]), max(last, span[1])


def _request_all(capture: Capture, anchors: Iterable[Key]) -> Iterator[Request]:
    model, values = capture.source.model, [value for (value,) in anchors]
    rows = _joined(capture.hops[0], values)
    for before, hop in pairwise(capture.hops):
        rows = _joined(hop, rows.values(before[2]))
    columns = keys.columns(model)
    for key in rows.order_by(*columns).values_list(*columns).iterator(CHUNK):
        yield Request(Operation.UPDATE, keys.row_id(model, key))


def _joined(hop: Hop, values: Any) -> QuerySet[Any]:
    model, near, _ = hop
    return model._base_manager.using(DEFAULT_DB_ALIAS).filter(**{f"{near}__in": values}).order_by()


def _old_values(capture: Capture, writes: Sequence[Indexed]) -> dict[int, dict[str, Any]]:
    """By index, the values that each write replaced, if the function takes `previous`."""
    readable = [(n, w) for n, w in writes if w.old_image and w.schema_hash == capture.schema_hash]
    olds = {n: write.old_image for n, write in readable if capture.source.takes_previous}
    return {
        index: dict(zip(capture.attnames, values, strict=True))
        for index, values in zip(olds, images.read(capture, list(olds.values())), strict=True)
        if isinstance(values, list)
    }


def _columns(
    capture: Capture, imaged: Sequence[tuple[int, Write, images.Image]], fields: Sequence[Any]
) -> list[tuple[int, Key | None]]:
    """Each image's index and a few of its columns, or None if a migration left them unreadable."""
    rows = images.read(capture, [image for *_, image in imaged], fields)
    return [
        # On PostgreSQL a renamed column reads as null.
        (index, None)
        if isinstance(row, Exception) or (None in row and write.schema_hash != capture.schema_hash)
        else (index, tuple(row))
        for (index, write, _), row in zip(imaged, rows, strict=True)
    ]
