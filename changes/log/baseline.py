"""Brings in the records that were stored before their source had triggers."""

from collections.abc import Iterator

from changes.backends import backend
from changes.capture.outbox import Operation, Request
from changes.feeds import Source
from changes.log import numbering
from changes.pipeline import latest, stored
from changes.pipeline.history import announced
from changes.utils.chunks import chunks

# Enough for numbering to store some records while it describes others.
CHUNKS_AT_ONCE = 5


def baseline(source: Source, *, silently: bool = False) -> Iterator[tuple[int, int]]:
    """Give each record a latest description and, if it has no event, a "created" one.

    Yields how many records each chunk read and announced.
    """
    if silently and source.append_only:
        return
    backend.transactions.expect_bulk_work()
    for group in chunks(stored.ids_in_chunks(source), CHUNKS_AT_ONCE):
        ids = {row: id for chunk in group for row, id in chunk.items()}
        known = latest.load(source, ids)
        unheard = set() if silently else set(ids.values()) - announced(source, ids.values())
        numbering.number_requests(
            source,
            [
                Request(Operation.BASELINE if id in unheard else Operation.FILL, row)
                for row, id in ids.items()
                if id in unheard or not (source.append_only or row in known)
            ],
        )
        yield len(ids), len(announced(source, unheard))
