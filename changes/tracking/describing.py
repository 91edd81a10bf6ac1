"""Calls a source's function, and turns its answers into what is stored."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import orjson
from django.db import Error
from django.db.models import Model
from django.utils import timezone

from changes.feeds import Change, Feed, Source
from changes.models import Audience
from changes.tracking import keys
from changes.utils.ids import new_id
from changes.utils.json import to_json
from changes.utils.times import UNIX_EPOCH

T = TypeVar("T")

AUDIENCES = frozenset(Audience.values)
SHOWN = (Audience.PUBLIC, Audience.TEST)
# PostgreSQL refuses an index entry over 2,700 bytes, and a character may take four.
INDEXED_LENGTH = 400
NO_BREAKS = bytes.maketrans(b"\r\n", b"  ")
# In place of a deletion that could not be described. Where the function gave None, it is "".
FAILED = "failed"


class Draft(NamedTuple):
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

    @property
    def is_shown(self) -> bool:
        return self.audience in SHOWN and not self.scoped_only


@dataclass(slots=True)
class Described:
    """One write's event, and what `Description` keeps of the state that it left."""

    change: str
    row_id: str
    record_id: str
    event: Draft | None
    # None if the function gave nothing, which says nothing of the record's scopes.
    scope_keys: str | None = None
    digest: str = ""
    deletion: str = ""
    # The record as if it were new, where readers may see that but get no event of this write.
    state: Draft | None = None

    def dumps(self) -> str:
        return orjson.dumps([getattr(self, name) for name in self.__slots__], tuple).decode()

    @classmethod
    def loads(cls, text: str) -> "Described":
        described = cls(*orjson.loads(text))
        described.event = described.event and Draft(*described.event)
        described.state = described.state and Draft(*described.state)
        return described


def describe(
    source: Source,
    record: Model,
    change: str,
    previous: Model | None = None,
    at: datetime | None = None,
) -> Described:
    """Raises what the function raises for this change. The caller reads the primary."""
    feed, record_id = source.feed, record_id_of(source, record)
    answer = source.describe(record, change, previous)
    if answer and answer.scoped_only and not source.append_only:
        raise ValueError("scoped_only needs append_only, and a feed without a snapshot.")
    event = None if answer is None else draft(feed, record_id, answer, at or timezone.now())
    row_id = keys.row_id_of(source.model, record)
    described = Described(change, row_id, record_id, event, event.scope_keys if event else None)
    if change == "deleted" or source.append_only:
        return described

    def add_state() -> None:
        # As a baseline would describe it, which depends on neither the change nor the past.
        state = answer if change == "created" else source.describe(record, "created")
        described.digest = digest(feed, state)
        if state and not event:
            described.scope_keys = " ".join(feed.scope_keys(state))
        if state and state.audience in SHOWN and not (event and event.is_shown):
            described.state = draft(feed, record_id, state, at or timezone.now())

    attempt(add_state, None)
    described.deletion = deletion_of(source, record)
    return described


def attempt(function: Callable[[], T], otherwise: T) -> T:
    """The function's result, or `otherwise` if it raises anything but a database error."""
    try:
        return function()
    except Error:
        raise
    except Exception:
        return otherwise


def record_id_of(source: Source, record: Model) -> str:
    return fit_id(source.record_id(record))


def fit_id(text: str) -> str:
    if (fitted := fit(text)) == text:
        return text
    unique = hashlib.blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()
    return f"{fitted[: INDEXED_LENGTH - 33]}~{unique}"


def fit(text: str, most: int = INDEXED_LENGTH) -> str:
    """For a column that events are found by. Readers get the payload, which is never cut."""
    return text[:most].replace("\0", "")


def draft(feed: Feed, record_id: str, change: Change, at: datetime) -> Draft:
    if change.audience not in AUDIENCES:
        raise ValueError(f"The audience {change.audience!r} is not one of {Audience.values}.")
    uid, at = new_id("evt"), (change.occurred_at or at).astimezone(UTC)
    # Only a pre-rendered orjson.Fragment could bring a line break, as white space.
    payload = to_json(feed.view.payload(uid, at, change)).translate(NO_BREAKS).decode()
    subject = fit(str(next(iter(change.subject.values()), "")))
    found_by = (record_id, subject, " ".join(feed.scope_keys(change)))
    kind = (fit(str(change.type), 100), str(change.audience))
    return Draft(uid, *kind, at.isoformat(), *found_by, payload, change.scoped_only)


def digest(feed: Feed, state: Change | None) -> str:
    """Equal for descriptions that tell readers the same, whatever their times."""
    told = state and (
        feed.view.payload("", UNIX_EPOCH, state),
        feed.scope_keys(state),
        state.audience,
    )
    return hashlib.blake2b(to_json(told, orjson.OPT_SORT_KEYS), digest_size=16).hexdigest()


def deletion_of(source: Source, record: Model) -> str:
    """The record's deletion, to keep until it is needed."""

    def dump() -> str:
        if (change := source.describe(record, "deleted")) is None:
            return ""
        scope_keys = " ".join(source.feed.scope_keys(change))
        parts = (change.type, change.data, change.subject, change.audience, scope_keys)
        return to_json(parts).decode()

    return attempt(dump, FAILED)


def deletion_draft(feed: Feed, record_id: str, deletion: str, at: datetime) -> Draft | None:
    if not deletion:
        return None
    type, data, subject, audience, scope_keys = orjson.loads(deletion)
    change = Change(type, data, subject, audience=audience)
    return draft(feed, record_id, change, at)._replace(scope_keys=scope_keys)


def describe_write(
    source: Source, old: Model | None, new: Model | None, change: str, at: datetime
) -> Described:
    """From a write's images. An update has its old one if the source `needs_old`."""
    if old is not None and new is not None and source.record_id(old) != source.record_id(new):
        change, old = "created", None
    record = old if new is None else new
    assert record is not None, "A write has an image."
    return describe(source, record, change, old if change == "updated" else None, at)


def needs_old(source: Source) -> bool:
    return source.takes_previous or source.key != "pk"
