"""What a copy holds, and how a feed's events change it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from changes.client import exact_json
from changes.client.errors import ClientError

Event = dict[str, Any]
# A record's type and id.
Key = tuple[str, str]


class Record(NamedTuple):
    type: str
    id: str
    data: Any = None
    is_deleted: bool = False
    # The record's earlier data must leave no trace, as after a deletion.
    is_redacted: bool = False

    @property
    def key(self) -> Key:
        return self.type, self.id

    @property
    def json(self) -> str:
        return exact_json.dumps(self.data).decode()


class Cascade(NamedTuple):
    """Deletes each record of this type whose data has this text in this field."""

    type: str
    field: str
    value: str


@dataclass(frozen=True)
class Format:
    """How to mirror the feeds of one wire format."""

    cursor_param: str
    # The cursor from which every record is read.
    start: str
    writes_of: Callable[[Event], Iterable[Record | Cascade]]
    # Further query parameters.
    params: Mapping[str, str] = field(default_factory=dict)


def no_record(event: Event) -> ClientError:
    return ClientError(f"The event {event.get('id')!r} has no record, so it cannot be mirrored.")


def _snapshot_writes(event: Event) -> tuple[Record]:
    # Not a match statement, which takes three times as long.
    try:
        type, id = event["record"]["type"], event["record"]["id"]
        if isinstance(type, str) and isinstance(id, str):
            if event["change"] == "deleted":
                return (Record(type, id, is_deleted=True),)
            return (Record(type, id, event["data"]),)
    except (KeyError, TypeError):
        pass
    raise no_record(event)


SNAPSHOT_FEED = Format("cursor", "snapshot", _snapshot_writes)
