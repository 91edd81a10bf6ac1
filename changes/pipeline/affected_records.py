"""Finds the records that outbox rows are about, through related tables if need be."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import Any

from changes.capture import images, keys
from changes.capture.keys import Key
from changes.capture.outbox import Indexed, Operation, Request, Write
from changes.capture.tables import Capture, Effect, captures
from changes.feeds import Source
from changes.pipeline import fan_out
from changes.pipeline.fan_out import Reached, Remainder
from changes.utils.attempts import attempt
from changes.utils.immutable import immutable


@immutable
class Touch:
    """The effect of one write on one record."""

    index: int
    write: Write
    row_id: str
    # None if a migration has changed the key's type, so that no record has this row id any more.
    key: Key | None
    operation: str
    # For `previous`: the values that the write replaced.
    old: Mapping[str, Any] = field(default_factory=dict)
    # The write was to a related row, and may have left the record's description as it was.
    is_related: bool = False

    @property
    def request(self) -> str:
        """The outbox operation that asks a later batch to repeat this touch."""
        return Operation.RELATED if self.is_related else self.operation


@immutable
class Traced:
    """The records that some writes touch, and requests for those that a batch has no room for."""

    touches: Sequence[Touch] = ()
    overflow: Sequence[tuple[int, Request]] = ()
    # False if some write could not be traced to its records.
    is_traced: bool = False


def trace(source: Source, writes: Sequence[Indexed]) -> Traced:
    by_link, fan_outs = defaultdict[str, list[Indexed]](list), list[Indexed]()
    for index, write in writes:
        is_fan_out = write.operation == Operation.FAN_OUT
        (fan_outs if is_fan_out else by_link[write.link]).append((index, write))
    parts = [attempt(partial(_trace_slice, source, fan_outs), Traced())] if fan_outs else []
    for link, group in sorted(by_link.items()):
        if not (capture := captures(source).get(link)):
            parts.append(Traced())
        elif capture.effect is not Effect.EVENTS:
            continue
        elif link:
            parts.append(attempt(partial(_trace_related, capture, group), Traced()))
        else:
            parts.append(_trace_own(capture, group))
    return Traced(
        [touch for part in parts for touch in part.touches],
        [request for part in parts for request in part.overflow],
        all(part.is_traced for part in parts),
    )


def all_touches(source: Source, writes: Sequence[Write]) -> Iterator[Touch]:
    """Yield every touch of the writes, including the overflow that later batches would handle."""
    while writes:
        traced = trace(source, list(enumerate(writes)))
        yield from traced.touches
        writes = [
            writes[index]._replace(operation=it.operation, new_image=it.image)
            for index, it in traced.overflow
        ]


def _trace_own(capture: Capture, writes: Sequence[Indexed]) -> Traced:
    model, olds = capture.source.model, _old_values(capture, writes)
    imaged = [(n, w, image) for n, w in writes if (image := w.new_image or w.old_image)]
    from_images = dict(_columns(capture, imaged, capture.key_fields))
    touches = []
    for n, write in writes:
        key = from_images[n] if n in from_images else keys.parse(model, write.row_key)
        if key or write.operation == Operation.COMPARE:
            row_id = keys.row_id(model, key) if key else write.row_key
            is_related = write.operation == Operation.RELATED
            operation = Operation.UPDATE if is_related else write.operation
            touches.append(Touch(n, write, row_id, key, operation, olds.get(n, {}), is_related))
    return Traced(touches, is_traced=len(touches) == len(writes))


def _trace_related(capture: Capture, writes: Sequence[Indexed]) -> Traced:
    imaged = [(n, w, image) for n, w in writes for image in (w.old_image, w.new_image) if image]
    found = _columns(capture, imaged, capture.traced_by)
    is_traced = all(values for _, values in found) and len(dict(found)) == len(writes)
    types = capture.generic and set(capture.generic.content_types().values_list("pk"))
    anchors: Reached = {}
    for index, values in found:
        if values and (types is None or values[1:] in types):
            fan_out.widen(anchors, values[:1], (index, index))
    touched, remainders = fan_out.follow(capture, anchors)
    # A remainder does not tell which of the writes it is left from.
    cause = writes[0][1] if len({(it.xact, it.context) for _, it in writes}) == 1 else None
    overflow = [(writes[0][0], remainder.as_request(cause)) for remainder in remainders]
    return Traced(_touches(capture, touched, writes), overflow, is_traced)


def _trace_slice(source: Source, writes: Sequence[Indexed]) -> Traced:
    """Follow one slice of one fan-out remainder. The others go to the back of the queue."""
    waiting: dict[Remainder, Indexed] = {}
    for index, write in writes:
        waiting.setdefault(Remainder.of(write), (index, write))
    index, write = waiting.pop(chosen := fan_out.whose_turn(waiting))
    capture = captures(source)[chosen.link]
    touched, remainders = fan_out.follow_slice(capture, chosen, index)
    later = [*waiting.items(), *((it, (index, write)) for it in remainders)]
    overflow = [(n, remainder.as_request(cause)) for remainder, (n, cause) in later]
    return Traced(_touches(capture, touched, [(index, write)]), overflow, is_traced=True)


def _touches(capture: Capture, touched: Reached, writes: Sequence[Indexed]) -> list[Touch]:
    model, by_index = capture.source.model, dict(writes)
    olds = _old_values(capture, writes) if capture.is_parent else {}
    return [
        Touch(
            *(n, by_index[n], keys.row_id(model, key), key, Operation.UPDATE, olds.get(n, {})),
            is_related=not capture.is_parent,
        )
        for key, span in touched.items()
        for n in set(span)
    ]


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
    """Each image's index and its values for `fields`, or None if a migration spoilt them."""
    rows = images.read(capture, [image for *_, image in imaged], fields)
    return [
        # On PostgreSQL a renamed column reads as null.
        (index, None)
        if isinstance(row, Exception) or (None in row and write.schema_hash != capture.schema_hash)
        else (index, tuple(row))
        for (index, write, _), row in zip(imaged, rows, strict=True)
    ]
