"""Loads each write from the row that its trigger copied."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from django.db.models import Model

from changes.capture import images, keys
from changes.capture.outbox import Indexed, Operation, Write
from changes.capture.tables import Capture
from changes.pipeline import answers, stored
from changes.pipeline.loaded_writes import LoadedWrite

DELETE = Operation.DELETE.value


def can_load(capture: Capture, write: Write) -> bool:
    """`capture` is that of the source's own table."""
    is_readable = write.schema_hash == capture.schema_hash or bool(write.described)
    return is_readable and capture.is_whole and not write.link


def load(
    capture: Capture, writes: Sequence[Indexed], *, knows_all: bool, with_relations: bool
) -> list[LoadedWrite]:
    source, model = capture.source, capture.source.model
    signalled = {n: answers.loads(write.described) for n, write in writes if write.described}
    readable = [(n, write) for n, write in writes if write.schema_hash == capture.schema_hash]
    olds = _records(capture, {n: w.old_image for n, w in readable if w.old_image})
    news = _records(
        capture, {n: w.new_image for n, w in readable if w.new_image and n not in signalled}
    )
    if with_relations:
        befores = [it for n, it in olds.items() if n in news and source.takes_previous]
        # The new ones last, since a prefetched child points back to the last record with its key.
        stored.fetch_relations(source, [*befores, *news.values()])

    loaded = []
    for n, write in writes:
        is_deletion = write.operation == DELETE
        record, previous = (olds.get(n), None) if is_deletion else (news.get(n), olds.get(n))
        if n in signalled:
            row_id, given = signalled[n]
        elif isinstance(record, Model):
            row_id, given = keys.row_id_of(model, record), None
        else:
            key = keys.parse(model, write.row_key)
            row_id, given = keys.row_id(model, key) if key else write.row_key, None
        # Its image may have been recorded after that of a later write.
        later = (Operation.COMPARE,) if write.unsure else ()
        loaded.append(
            LoadedWrite(
                source, row_id, n, write, write.operation, record, previous, given, knows_all, later
            )
        )
    # One statement that deletes a key and writes it again may be recorded in either order.
    if revived := keys.stored(source, [it.row_id for it in loaded if it.operation == DELETE]):
        unsure = (Operation.COMPARE,)
        return [replace(it, follow_ups=unsure) if it.row_id in revived else it for it in loaded]
    return loaded


def _records(
    capture: Capture, texts: Mapping[int, images.Image]
) -> dict[int, Model | images.Unreadable]:
    return dict(zip(texts, images.records(capture, list(texts.values())), strict=True))
