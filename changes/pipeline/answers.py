"""Calls a source's function for one record, and keeps what it answers."""

import hashlib
from dataclasses import replace
from datetime import datetime

import orjson
from django.db import Error
from django.db.models import Model
from django.utils import timezone

from changes.feeds import Change, Feed, Source
from changes.pipeline.events import SHOWN, NewEvent, fit_id, new_event
from changes.pipeline.observation import describe
from changes.pipeline.tombstones import FAILED_TOMBSTONE, KNOWN, NO_TOMBSTONE, Tombstone
from changes.utils.immutable import immutable
from changes.utils.json import to_exact_json
from changes.utils.times import UNIX_EPOCH

# How an outbox row spells `FAILED_TOMBSTONE`.
FAILED = "failed"


@immutable
class Answers:
    """One write's event, and what is to be kept of the state that the write left."""

    change: str
    record_id: str
    event: NewEvent | None
    # None if the function gave nothing, which says nothing of the record's scopes.
    scope_keys: str | None = None
    # Of the record's state. Empty if the function raised when it was asked for that.
    digest: str = ""
    tombstone: Tombstone = NO_TOMBSTONE
    # The record as if it were new, where readers may see that but get no event of this write.
    state: NewEvent | None = None
    # What the function raised when it was asked for the state, if readers depend on that.
    error: Exception | None = None


def dumps(it: Answers, row_id: str, code: str) -> str:
    """For an outbox row: the code's digest, and JSON. Empty if it must be described again."""
    if it.error:
        return ""
    tombstone = FAILED if it.tombstone == FAILED_TOMBSTONE else it.tombstone.json
    values = (
        it.change,
        row_id,
        it.record_id,
        it.event,
        it.scope_keys,
        it.digest,
        tombstone,
        it.state,
    )
    return code + orjson.dumps(values, tuple).decode()


def code_in(text: str) -> str:
    return text[: max(0, text.find("["))]


def loads(text: str) -> tuple[str, Answers]:
    """The record's row id, and the answers."""
    values = orjson.loads(text.removeprefix(code_in(text)))
    change, row_id, record_id, event, scope_keys, digest, json, state = values
    event, state = (it and NewEvent(*it) for it in (event, state))
    tombstone = FAILED_TOMBSTONE if json == FAILED else Tombstone(KNOWN, json)
    return row_id, Answers(change, record_id, event, scope_keys, digest, tombstone, state)


def ask(
    source: Source,
    record: Model,
    change: str,
    previous: Model | None = None,
    at: datetime | None = None,
) -> Answers:
    """Ask the function for this change, and for the record's state and tombstone.

    Raises only what the function raises for this change, and database errors.
    """
    feed, record_id, at = source.feed, record_id_of(source, record), at or timezone.now()
    answer = describe(source, record, change, previous)
    event = None if answer is None else _event_of(source, record_id, answer, at)
    scope_keys = event.scope_keys if event else None
    if change == "deleted" or source.append_only:
        return Answers(change, record_id, event, scope_keys)

    state_digest, untold, error, is_told = "", None, None, event and event.is_shown
    try:
        # As a baseline would describe it, which depends on neither the change nor the past.
        state = answer if change == "created" else describe(source, record, "created")
        state_keys = _scope_keys(feed, state, answer, event) if state else ""
        if state and not is_told and state.audience in SHOWN:
            untold = new_event(feed, record_id, state, at, state_keys)
        state_digest = digest(feed, state, state_keys)
        if state and not event:
            scope_keys = state_keys
    except Error:
        raise
    except Exception as raised:
        # Only the state shows whether readers are to keep a record that gives them no event.
        untold, error = None, raised if (feed.snapshot or feed.scopes) and not is_told else None
    tombstone = tombstone_of(source, record, answer, event)
    return Answers(change, record_id, event, scope_keys, state_digest, tombstone, untold, error)


def as_update(source: Source, record: Model, state: Answers, at: datetime) -> Answers:
    """The answers for "created", with the function's event for an update if it gives one."""
    if (answer := describe(source, record, "updated", record)) is None:
        return state
    event = _event_of(source, state.record_id, answer, at)
    is_untold = state.event and state.event.is_shown and not event.is_shown
    untold = state.event if is_untold else None
    return replace(state, change="updated", event=event, scope_keys=event.scope_keys, state=untold)


def tombstone_of(
    source: Source, record: Model, other: Change | None = None, event: NewEvent | None = None
) -> Tombstone:
    """`other` is an earlier answer for the record, and `event` was made from that."""
    try:
        if (change := describe(source, record, "deleted")) is None:
            return NO_TOMBSTONE
        return Tombstone.of(change, _scope_keys(source.feed, change, other, event))
    except Error:
        raise
    except Exception:
        return FAILED_TOMBSTONE


def digest(feed: Feed, state: Change | None, scope_keys: str) -> str:
    """Equal for descriptions that tell readers the same, whatever their times."""
    told = state and (feed.view.payload("", UNIX_EPOCH, state), scope_keys.split(), state.audience)
    return hashlib.blake2b(to_exact_json(told, orjson.OPT_SORT_KEYS), digest_size=16).hexdigest()


def record_id_of(source: Source, record: Model) -> str:
    return fit_id(source.record_id(record))


def _event_of(source: Source, record_id: str, answer: Change, at: datetime) -> NewEvent:
    if answer.scoped_only and not source.append_only:
        raise ValueError("scoped_only needs append_only, and a feed without a snapshot.")
    return new_event(source.feed, record_id, answer, at, source.feed.scope_keys(answer))


def _scope_keys(feed: Feed, change: Change, other: Change | None, event: NewEvent | None) -> str:
    """A record's three answers usually name the same scopes."""
    is_same = other is not None and change.scopes == other.scopes
    return event.scope_keys if is_same and event else feed.scope_keys(change)
