"""How the notes board's events change a copy of it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from changes.client import remote
from changes.client.destinations import Target
from changes.client.records import SNAPSHOT_FEED, Cascade, Event, Format, Record, no_record


def _writes(event: Event) -> Iterator[Record | Cascade]:
    match event:
        case {"type": "note" | "withdrawal", "id": str(id), "record": None}:
            yield Record("note", id, is_deleted=True)
            yield Cascade("report", "note_id", id)
        case {"type": "report" | "erasure", "id": str(id), "record": None}:
            yield Record("report", id, is_deleted=True)
        case {"type": "note" | "report" | "erasure" as type, "id": str(id), "record": dict(record)}:
            # No event tells of a label's erasure, so a copy must not hold one.
            data = {name: value for name, value in record.items() if name != "author"}
            kind = "note" if type == "note" else "report"
            yield Record(kind, id, data, is_redacted=type == "erasure")
        case _:
            raise no_record(event)


FORMATS = (SNAPSHOT_FEED, Format("since", "", _writes, {"include": "record"}))

check = partial(remote.check, formats=FORMATS)


def mirror(url: str, file: Target, **options: Any) -> None:
    """`changes.client.mirror`, also for the board. `file` is any destination."""
    remote.mirror(url, file, formats=FORMATS, **options)
