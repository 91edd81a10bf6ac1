"""Turns a describe function's `Change` into the event that is stored."""

import hashlib
from datetime import UTC, datetime
from typing import NamedTuple

from changes.feeds import Change, Feed
from changes.models import Audience
from changes.utils.ids import new_id
from changes.utils.json import to_exact_json
from changes.utils.times import iso_format

# Each leads to itself as a plain string.
AUDIENCES = {value: value for value in Audience.values}
PUBLIC, PRIVATE = Audience.PUBLIC.value, Audience.PRIVATE.value
SHOWN = frozenset([PUBLIC, Audience.TEST.value])
# PostgreSQL refuses an index entry over 2,700 bytes, and a character may take four.
INDEXED_LENGTH = 400


class NewEvent(NamedTuple):
    """An event without its position."""

    uid: str
    type: str
    audience: str
    occurred_at: str
    record_id: str
    subject: str
    scope_keys: str
    payload: str
    scoped_only: bool = False
    stays_in: str = ""
    change: str = ""

    @property
    def is_shown(self) -> bool:
        return self.audience in SHOWN and not self.scoped_only

    def with_payload(self, payload: str, change: str = "") -> "NewEvent":
        return NewEvent._make((*self[:7], payload, self.scoped_only, self.stays_in, change))


def new_event(
    feed: Feed,
    record_id: str,
    change: Change,
    at: datetime,
    scopes: str,
    changed: list[str] | None = None,
) -> NewEvent:
    """`scopes` has the keys of the event's scopes. `changed` is for a published record's update."""
    if change.audience not in AUDIENCES:
        raise ValueError(f"The audience {change.audience!r} is not one of {Audience.values}.")
    uid, at = new_id("evt"), (change.occurred_at or at).astimezone(UTC)
    payload = feed.view.payload(uid, at, change)
    return NewEvent(
        uid,
        fit(str(change.type), 100),
        AUDIENCES[change.audience],
        iso_format(at),
        record_id,
        fit(str(next(iter(change.subject.values())))) if change.subject else "",
        scopes,
        _one_line(payload if changed is None else payload | {"changed": changed}),
        bool(change.scoped_only),
    )


def erased_payload(
    feed: Feed, source: str, record_id: str, uid: str, at: datetime, type: str
) -> str:
    """It names its record on any feed, or a reader who is behind could not tell what to drop."""
    marks = {"erased": True, "record": {"type": source, "id": record_id}}
    payload = feed.view.payload(uid, at.astimezone(UTC), Change(type)) | marks
    has_change = feed.snapshot or any(it.publication and it.name == source for it in feed.sources)
    return _one_line(payload | {"change": "deleted"} if has_change else payload)


def _one_line(payload: object) -> str:
    # Only a pre-rendered orjson.Fragment could bring a line break, as white space.
    return to_exact_json(payload).decode().replace("\n", " ").replace("\r", " ")


def fit_id(text: str) -> str:
    if (fitted := fit(text)) == text:
        return text
    unique = hashlib.blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()
    return f"{fitted[: INDEXED_LENGTH - 33]}~{unique}"


def fit(text: str, most: int = INDEXED_LENGTH) -> str:
    """For a column that events are found by. Readers get the payload, which is never cut."""
    return text[:most].replace("\0", "")
