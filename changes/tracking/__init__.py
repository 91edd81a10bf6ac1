"""From a write to its description. Triggers record every write; signals describe saves early."""

from collections.abc import Iterator, Sequence

from django.db import connection
from django.db.models import Model

from changes.errors import UntrackedWrite
from changes.feeds import Source
from changes.tracking import describing, hints, images, keys, outbox
from changes.tracking.captures import captures, reads_stored, sources_of
from changes.tracking.stored import locked
from changes.utils.chunks import chunks
from changes.utils.primary import reading_primary


def announce(records: Sequence[Model], change: str) -> None:
    """Tell readers of records of one model that this transaction wrote inside `untracked()`."""
    if change not in outbox.OPERATIONS:
        raise ValueError(f"The change {change!r} is not one of {list(outbox.OPERATIONS)}.")
    if not connection.in_atomic_block:
        raise UntrackedWrite("Announce records inside the transaction that writes them.")
    for chunk in chunks(records):
        for source in sources_of(type(chunk[0])):
            announce_to(source, chunk, change)


@reading_primary()
def announce_to(source: Source, records: Sequence[Model], change: str) -> None:
    model, operation = source.model, outbox.OPERATIONS[change]
    given = {keys.row_key(model, keys.key_of(model, record)): record for record in records}
    if reads_stored(source):
        ids = [keys.row_id_of(model, record) for record in given.values()]
        outbox.request(source, [(operation, row_id) for row_id in ids])
    else:
        outbox.add(source, [(operation, *row) for row in _unheard(source, given, change)])
    hints.wrote(source.feed.name)


def _unheard(source: Source, given: dict[str, Model], change: str) -> Iterator[tuple[str, str]]:
    """The key and description of each record whose present state no trigger has just copied."""
    capture, stored = captures(source)[""], locked(source, given.values())
    last = {write.row_key: write for write in reversed(outbox.own(source, given))}
    written = [w for w in last.values() if w.new_image and w.stamp == capture.stamp]
    copies = images.read(capture, [write.new_image for write in written])
    copied = {write.row_key: values for write, values in zip(written, copies, strict=True)}

    for row_key, instance in given.items():
        if change == "deleted":
            heard = row_key in last and last[row_key].operation == outbox.Operation.DELETE
            record = None if heard else stored.get(row_key, instance)
        elif record := stored.get(row_key):
            heard = copied.get(row_key) == [getattr(record, name) for name in capture.attnames]
            record = None if heard else record
        if record is not None:
            previous = record if change == "updated" else None
            yield row_key, describing.describe(source, record, change, previous).dumps()
