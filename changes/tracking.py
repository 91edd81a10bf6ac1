"""`announce()`: events for writes that `untracked()` hid."""

from collections.abc import Sequence

from django.db import connection
from django.db.models import Model

from changes.capture.outbox import OPERATIONS
from changes.capture.tables import sources_of
from changes.errors import UntrackedWrite
from changes.pipeline import announcements
from changes.pipeline.environment import describing
from changes.utils.chunks import chunks


def announce(records: Sequence[Model], change: str) -> None:
    """Add events for records of one model that this transaction wrote inside `untracked()`."""
    if change not in OPERATIONS:
        raise ValueError(f"The change {change!r} is not one of {list(OPERATIONS)}.")
    if not connection.in_atomic_block:
        raise UntrackedWrite("Announce records inside the transaction that writes them.")
    for chunk in chunks(records):
        for source in sources_of(type(chunk[0])):
            with describing(source.feed):
                announcements.record(source, chunk, change)
