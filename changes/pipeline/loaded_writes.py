"""What both loaders give, and what describing a loaded write can come to."""

from collections.abc import Sequence
from typing import Protocol

from changes.capture.outbox import Request, Write
from changes.feeds import Source
from changes.pipeline.answers import Described
from changes.pipeline.latest import Latest
from changes.utils.immutable import immutable

# A write, after its index in the batch.
Indexed = tuple[int, Write]


@immutable
class Changed:
    """The function has described the write."""

    described: Described
    # What readers hold of the record.
    before: Latest | None


@immutable
class Unchanged:
    """Readers need no news of the record, but its description is to be kept."""

    described: Described


@immutable
class Deleted:
    """The record is gone, and its tombstone is to be sent."""

    before: Latest


@immutable
class Skipped:
    """There is nothing to say, or a later write will say it."""

    # Operations to request again, for a later batch.
    retry: Sequence[str] = ()
    is_creation: bool = False


Outcome = Changed | Unchanged | Deleted | Skipped


class LoadedWrite(Protocol):
    """A write, or several to one record, with what is needed to describe it."""

    @property
    def source(self) -> Source: ...

    @property
    def row_id(self) -> str: ...

    @property
    def index(self) -> int:
        """Where in the batch its events belong."""

    @property
    def write(self) -> Write:
        """The one at that index."""

    @property
    def writes(self) -> Sequence[Indexed]:
        """All that it stands for."""

    @property
    def is_deletion(self) -> bool: ...

    def is_described(self, last: Latest | None) -> bool:
        """Whether `describe` is sure not to call the project's function."""

    def is_dispensable(self, last: Latest | None) -> bool:
        """Whether readers miss nothing if it cannot be described."""

    def describe(self, last: Latest | None) -> Outcome:
        """Raises a database error, or what the function raises."""

    def follow_ups(self, *, was_described: bool, done: int) -> Sequence[str]:
        """The operations to request for its record, when the batch ends after `done` writes."""


@immutable
class Loaded:
    """One source's part of a batch."""

    writes: Sequence[LoadedWrite]
    # For related rows that touch too many records for a batch: an index, and a request to go on.
    overflow: Sequence[tuple[int, Request]] = ()
    # False if a row could not be traced to its record, so that only a repair will do.
    is_traced: bool = True
