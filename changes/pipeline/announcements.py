"""Adds outbox rows for a transaction's writes that no trigger recorded."""

from collections.abc import Iterable, Iterator, Sequence

from django.db.models import Model

from changes.capture import images, keys, outbox
from changes.capture.outbox import Operation, Request
from changes.capture.tables import captures
from changes.feeds import Source
from changes.pipeline import answers, deploys
from changes.utils.rows import fetch_related


def record(source: Source, records: Sequence[Model], change: str) -> None:
    model, operation = source.model, outbox.OPERATIONS[change]
    given = {keys.row_key(model, keys.key_of(model, record)): record for record in records}
    if captures(source)[""].is_standalone:
        unrecorded = _unrecorded(source, given, change)
        outbox.request(source, [Request(operation, *row) for row in unrecorded])
    else:
        ids = [keys.row_id_of(model, record) for record in given.values()]
        outbox.request(source, [Request(operation, row_id) for row_id in ids])


def locked(source: Source, instances: Iterable[Model]) -> dict[str, Model]:
    """Lock the stored records, to order their events among other writers'. Keyed by row key."""
    model = source.model
    rows = source.records().select_related(None).select_for_update(no_key=True)
    records = list(keys.having(rows, [keys.key_of(model, instance) for instance in instances]))
    fetch_related(records, source.select_related)
    return {keys.row_key(model, keys.key_of(model, record)): record for record in records}


def _unrecorded(source: Source, given: dict[str, Model], change: str) -> Iterator[tuple[str, str]]:
    """The key and description of each record whose present state no trigger has just copied."""
    capture, stored = captures(source)[""], locked(source, given.values())
    last = {write.row_key: write for write in reversed(outbox.own(source, given))}
    written = [w for w in last.values() if w.new_image and w.schema_hash == capture.schema_hash]
    copies = images.read(capture, [write.new_image for write in written])
    copied = {write.row_key: values for write, values in zip(written, copies, strict=True)}
    code = deploys.code_of(source.feed).whole

    for row_key, instance in given.items():
        record = stored.get(row_key, instance if change == "deleted" else None)
        if record is None:
            continue
        if change == "deleted":
            is_recorded = row_key in last and last[row_key].operation == Operation.DELETE
        else:
            is_recorded = copied.get(row_key) == [getattr(record, n) for n in capture.attnames]
        if not is_recorded:
            previous = record if change == "updated" else None
            given_answers = answers.ask(source, record, change, previous)
            yield row_key, answers.dumps(given_answers, keys.row_id_of(source.model, record), code)
