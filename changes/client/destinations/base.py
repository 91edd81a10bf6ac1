import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from typing import Any, Self

from changes.client.errors import ClientError, Conflict
from changes.client.records import Record

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    """How far a copy has come. A destination stores it with the records."""

    # The feed and its scope.
    source: str
    cursor_param: str = "cursor"
    # Empty until a rebuild's first page is stored.
    cursor: str = ""
    # A random id, new for each rebuild.
    build: str = ""
    # Rises by one with each checkpoint of a build.
    serial: int = 0
    # Writes go to the new copy, which readers do not see yet.
    is_rebuilding: bool = False
    # `Destination.load` sets this to False if something other than the mirror changed the records.
    is_intact: bool = True

    def next(self, **changes: Any) -> Self:
        return replace(self, serial=self.serial + 1, **changes)

    def must_follow(self, stored: "Checkpoint | None") -> None:
        """Raises Conflict unless this checkpoint comes right after the stored one."""
        expected = (self.build, self.serial - 1, True)
        if not stored or (stored.build, stored.serial, stored.is_intact) != expected:
            raise Conflict("Another worker or program has changed the copy.")

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        if fields.pop("format") > FORMAT:
            raise ClientError("The copy was written by a later release.")
        return cls(**fields)


class Destination(ABC):
    """Where a mirror keeps its copy.

    A method raises Unavailable if trying again may help, and Refused for records that it cannot
    store. Where two workers can meet, `apply` and `finish_rebuild` call `checkpoint.must_follow`
    under the lock that they write with.
    """

    # Whether another thread may write a page while the next is read.
    allows_threads = False

    @abstractmethod
    def load(self) -> Checkpoint | None:
        """The last checkpoint that was stored. Returning None starts a rebuild."""

    @abstractmethod
    def apply(self, records: Sequence[Record], checkpoint: Checkpoint) -> None:
        """Store or delete the records, and the checkpoint with them or after them.

        No record comes twice in a call. While `checkpoint.is_rebuilding`, write to the new copy.
        """

    @abstractmethod
    def begin_rebuild(self, checkpoint: Checkpoint) -> None:
        """Start an empty new copy, in place of any unfinished one, and store the checkpoint."""

    @abstractmethod
    def finish_rebuild(self, checkpoint: Checkpoint) -> None:
        """Show readers the new copy in place of the old, and store the checkpoint."""

    @abstractmethod
    def records(self) -> Iterable[Record]:
        """Every record, in any order. During a rebuild, those of the new copy."""

    def find(self, type: str, field: str, values: Collection[str]) -> Iterable[str]:
        """The ids of the records of `type` whose `field` has one of `values`."""
        return [it.id for it in self.records() if it.type == type and has(it.data, field, values)]

    def is_equal(self, stored: str, given: str) -> bool:
        """Whether data from `records` is what storing the feed's would give. Both are JSON."""

        def number(digits: str) -> tuple[Decimal]:
            # By value, since PostgreSQL respells 1e20, and in a tuple, since 1 == True.
            return (Decimal(digits),)

        one, other = (
            json.loads(it, parse_int=number, parse_float=number) for it in (stored, given)
        )
        return bool(one == other)

    def tidy(self) -> None:  # noqa: B027
        """Called whenever the copy has caught up."""

    def close(self) -> None:  # noqa: B027
        """Close any connection. A later call may open another."""

    def __str__(self) -> str:
        """The name for logs and pages. It must hold no password."""
        return type(self).__qualname__


def has(data: Any, field: str, values: Collection[str]) -> bool:
    return isinstance(data, dict) and isinstance(data.get(field), str) and data[field] in values
