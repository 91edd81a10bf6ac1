"""Calls a source's function, and turns its answers into what is stored."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import orjson
from django.conf import settings
from django.db import Error
from django.db.models import Model
from django.utils import timezone, translation

from changes.capture import keys
from changes.capture.outbox import CHANGES, Write
from changes.client import exact_json
from changes.feeds import Change, Feed, Source
from changes.models import Audience
from changes.utils.ids import new_id
from changes.utils.immutable import immutable
from changes.utils.json import to_exact_json
from changes.utils.primary import reading_primary
from changes.utils.times import UNIX_EPOCH

T = TypeVar("T")
U = TypeVar("U")

# Each leads to itself as a plain string.
AUDIENCES = {value: value for value in Audience.values}
SHOWN = frozenset([Audience.PUBLIC.value, Audience.TEST.value])
# PostgreSQL refuses an index entry over 2,700 bytes, and a character may take four.
INDEXED_LENGTH = 400

# The rows that one statement writes share their time.
_iso_format = lru_cache(16)(datetime.isoformat)


class NoTombstone(StrEnum):
    """Stored in place of a tombstone, which is a record's deletion as JSON."""

    # The function gave None.
    NONE = ""
    # The function raised.
    FAILED = "failed"
    # The record has been forgotten. JSON may follow, for a deletion that readers are still owed.
    ERASED = "erased"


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

    @property
    def is_shown(self) -> bool:
        return self.audience in SHOWN and not self.scoped_only

    def with_payload(self, payload: str) -> "NewEvent":
        return NewEvent(*self[:7], payload, self.scoped_only)


@immutable
class Described:
    """One write's event, and what is to be kept of the state that it left."""

    change: str
    row_id: str
    record_id: str
    event: NewEvent | None
    # None if the function gave nothing, which says nothing of the record's scopes.
    scope_keys: str | None = None
    # Empty if the function raised when it was asked for the state.
    digest: str = ""
    tombstone: str = NoTombstone.NONE
    # The record as if it were new, where readers may see that but get no event of this write.
    state: NewEvent | None = None
    # What the function raised when it was asked for the state, if readers depend on that.
    error: Exception | None = None

    def dumps(self, code: str) -> str:
        """A digest of the code that described it, and JSON. Empty if it must be described again."""
        if self.error:
            return ""
        values = [getattr(self, name) for name in self.__match_args__[:-1]]
        return code + orjson.dumps(values, tuple).decode()

    @staticmethod
    def code_in(text: str) -> str:
        return text[: max(0, text.find("["))]

    @classmethod
    def loads(cls, text: str) -> "Described | None":
        """None for an outbox row that no signal has described."""
        if not text:
            return None
        values = orjson.loads(text.removeprefix(cls.code_in(text)))
        change, row_id, record_id, event, scope_keys, digest, tombstone, state = values
        event, state = (it and NewEvent(*it) for it in (event, state))
        return cls(change, row_id, record_id, event, scope_keys, digest, tombstone, state)


@contextmanager
def project_defaults() -> Iterator[None]:
    """Run a project's functions inside this, so that they give the same whoever calls them."""
    with reading_primary(), translation.override(settings.LANGUAGE_CODE), timezone.override(None):
        yield


def describe(
    source: Source,
    record: Model,
    change: str,
    previous: Model | None = None,
    at: datetime | None = None,
) -> Described:
    """Ask the function for this change, and for the record's state and tombstone.

    Raises only what it raises for this change.
    """
    feed, record_id, at = source.feed, record_id_of(source, record), at or timezone.now()
    answer = source.describe(record, change, previous)
    event = None if answer is None else _event_of(source, record_id, answer, at)
    row_id, scope_keys = keys.row_id_of(source.model, record), event.scope_keys if event else None
    if change == "deleted" or source.append_only:
        return Described(change, row_id, record_id, event, scope_keys)

    state_digest, untold, error, is_told = "", None, None, event and event.is_shown
    try:
        # As a baseline would describe it, which depends on neither the change nor the past.
        state = answer if change == "created" else source.describe(record, "created")
        if state and not is_told and state.audience in SHOWN:
            untold = new_event(feed, record_id, state, at)
        state_digest = digest(feed, state)
        if state and not event:
            scope_keys = " ".join(feed.scope_keys(state))
    except Error:
        raise
    except Exception as raised:
        # Only the state shows whether readers are to keep a record that gives them no event.
        untold, error = None, raised if (feed.snapshot or feed.scopes) and not is_told else None
    tombstone = tombstone_of(source, record)
    return Described(
        change, row_id, record_id, event, scope_keys, state_digest, tombstone, untold, error
    )


def as_update(source: Source, record: Model, state: Described, at: datetime) -> Described:
    """A record whose "created" description is `state`, as an update if the function gives one."""
    if (answer := source.describe(record, "updated", record)) is None:
        return state
    event = _event_of(source, state.record_id, answer, at)
    is_untold = state.event and state.event.is_shown and not event.is_shown
    untold = state.event if is_untold else None
    return replace(state, change="updated", event=event, scope_keys=event.scope_keys, state=untold)


def _event_of(source: Source, record_id: str, answer: Change, at: datetime) -> NewEvent:
    if answer.scoped_only and not source.append_only:
        raise ValueError("scoped_only needs append_only, and a feed without a snapshot.")
    return new_event(source.feed, record_id, answer, at)


def describe_write(source: Source, write: Write, old: Model | None, new: Model | None) -> Described:
    """Describe a write from the records that its images make."""
    record, change = old if new is None else new, CHANGES[write.operation]
    assert record is not None, "A write has an image."
    if old is not None and source.record_id(old) != source.record_id(record):
        change = "created"
    # The old row was not copied if the function took no `previous` at the time.
    previous = record if old is None else old
    return describe(source, record, change, previous if change == "updated" else None, write.time)


def attempt(function: Callable[[], T], otherwise: U) -> T | U:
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


def new_event(feed: Feed, record_id: str, change: Change, at: datetime) -> NewEvent:
    if change.audience not in AUDIENCES:
        raise ValueError(f"The audience {change.audience!r} is not one of {Audience.values}.")
    uid, at = new_id("evt"), (change.occurred_at or at).astimezone(UTC)
    return NewEvent(
        uid,
        fit(str(change.type), 100),
        AUDIENCES[change.audience],
        _iso_format(at),
        record_id,
        fit(str(next(iter(change.subject.values())))) if change.subject else "",
        " ".join(feed.scope_keys(change)),
        _one_line(feed.view.payload(uid, at, change)),
        change.scoped_only,
    )


def erased_payload(
    feed: Feed, source: str, record_id: str, uid: str, at: datetime, type: str
) -> str:
    """It names its record on any feed, or a reader who is behind could not tell what to drop."""
    marks = {"erased": True, "record": {"type": source, "id": record_id}}
    payload = feed.view.payload(uid, at.astimezone(UTC), Change(type)) | marks
    return _one_line(payload | {"change": "deleted"} if feed.snapshot else payload)


def _one_line(payload: object) -> str:
    # Only a pre-rendered orjson.Fragment could bring a line break, as white space.
    return to_exact_json(payload).decode().replace("\n", " ").replace("\r", " ")


def digest(feed: Feed, state: Change | None) -> str:
    """Equal for descriptions that tell readers the same, whatever their times."""
    told = state and (
        feed.view.payload("", UNIX_EPOCH, state),
        feed.scope_keys(state),
        state.audience,
    )
    return hashlib.blake2b(to_exact_json(told, orjson.OPT_SORT_KEYS), digest_size=16).hexdigest()


def tombstone_of(source: Source, record: Model) -> str:
    """The record's deletion, described while its relations exist and kept until it is needed."""
    try:
        if (change := source.describe(record, "deleted")) is None:
            return NoTombstone.NONE
        scope_keys = " ".join(source.feed.scope_keys(change))
        parts = (change.type, change.data, change.subject, change.audience, scope_keys)
        return to_exact_json(parts).decode()
    except Error:
        raise
    except Exception:
        return NoTombstone.FAILED


def erased_tombstone(tombstone: str) -> str:
    """Without its data and subject."""
    if not (parts := _parts_of(tombstone)):
        return NoTombstone.ERASED
    type, _, _, *rest = parts
    return NoTombstone.ERASED + to_exact_json([type, {}, {}, *rest]).decode()


def tombstone_event(
    source: Source, record_id: str, tombstone: str, at: datetime
) -> NewEvent | None:
    if not (parts := _parts_of(tombstone)):
        return None
    type, data, subject, audience, scope_keys = parts
    event = new_event(source.feed, record_id, Change(type, data, subject, audience=audience), at)
    if tombstone.startswith(NoTombstone.ERASED):
        payload = erased_payload(source.feed, source.name, record_id, event.uid, at, type)
        event = event.with_payload(payload)
    return event._replace(scope_keys=scope_keys)


def _parts_of(tombstone: str) -> list[Any] | None:
    text = tombstone.removeprefix(NoTombstone.ERASED)
    return exact_json.loads(text) if text.startswith("[") else None
