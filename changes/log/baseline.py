"""Brings in the records that were stored before their source had triggers."""

from collections.abc import Iterator

from changes.capture.outbox import Operation, Request
from changes.feeds import Source
from changes.log import numbering
from changes.pipeline import latest, stored
from changes.pipeline.history import announced
from changes.utils import sql


def baseline(source: Source, *, silently: bool = False) -> Iterator[tuple[int, int]]:
    """Give each record a latest description and, if it has no event, a "created" one.

    Yields how many records each chunk read and announced.
    """
    if silently and source.append_only:
        return
    sql.expect_bulk_work()
    for ids in stored.ids_in_chunks(source):
        known = latest.load(source, ids)
        unheard = set() if silently else set(ids.values()) - announced(source, ids.values())
        told = numbering.number_requests(
            source,
            [
                Request(Operation.BASELINE if id in unheard else Operation.FILL, row)
                for row, id in ids.items()
                if id in unheard or not (source.append_only or row in known)
            ],
        )
        yield len(ids), len(unheard & told) + len(announced(source, unheard - told))
