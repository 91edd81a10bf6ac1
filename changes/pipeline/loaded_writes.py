"""What the load stage gives, whether a record came from a trigger's image or from the tables."""

from collections.abc import Sequence

from django.db.models import Model

from changes.capture.images import Unreadable
from changes.capture.outbox import WRITES, Request, Write
from changes.feeds import Source
from changes.pipeline.affected_records import Touch
from changes.pipeline.answers import Answers
from changes.utils.immutable import immutable


@immutable
class LoadedWrite:
    """One write to a record, or several that are described together."""

    source: Source
    row_id: str
    # Where in the batch its events belong, and the outbox row there.
    index: int
    write: Write
    # INSERT, UPDATE, DELETE, BASELINE, COMPARE, FILL or GIVE_UP.
    operation: str
    # The record after the write, or as a deletion's image has it. None if there is neither.
    record: Model | Unreadable | None
    # The record before an update, if the trigger copied that.
    previous: Model | Unreadable | None
    # If a signal has described the write already.
    answers: Answers | None
    # Whether every record that readers hold has a latest description.
    knows_all: bool
    # The operations to request for the record, once this has been decided and not held.
    follow_ups: Sequence[str]
    # Whether the record's own row was written, as opposed to a related row or none.
    is_own: bool = True
    # Whether `record` is as the write left it, and not as it is stored now.
    is_image: bool = True
    # Another write will say how the record stands, so this one gives no event.
    is_superseded: bool = False
    # The outbox rows that it stands for, if it came from the tables.
    touches: Sequence[Touch] = ()
    # If its event stands for later writes too: the last of them, with the context that all share.
    shown: Write | None = None

    @property
    def rows(self) -> list[tuple[int, Write]]:
        """Each with its index."""
        return [(it.index, it.write) for it in self.touches] or [(self.index, self.write)]

    @property
    def cause(self) -> Write:
        """The outbox row that its events are put down to: a project's write, if there is one."""
        if it := self.shown:
            return self.write._replace(operation=it.operation, xact=it.xact, context=it.context)
        if self.write.operation in WRITES:
            return self.write
        return next((it.write for it in self.touches if it.write.operation in WRITES), self.write)

    def requests_for_rows(self, below: int) -> list[str]:
        """The operations that can stand in for those of its `touches` that lie below an index."""
        return sorted({touch.request for touch in self.touches if touch.index < below})


@immutable
class Loaded:
    """One source's share of some outbox rows."""

    writes: Sequence[LoadedWrite]
    # For related rows that touch too many records for a batch: an index, and a request to go on.
    overflow: Sequence[tuple[int, Request]] = ()
    # False if a row could not be traced to its record, so that only a repair will do.
    is_traced: bool = True
    # A row is of a table that the function queries with no path.
    wants_audit: bool = False
