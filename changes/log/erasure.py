"""Erases a deleted or hidden record's text from a feed. Its events keep their places."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal, Inexact
from typing import Any, NamedTuple

import orjson
from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import DEFAULT_DB_ALIAS, DatabaseError
from django.db.models import DecimalField, Model, Q, QuerySet
from django.dispatch import Signal

from changes.backends import backend
from changes.capture import keys
from changes.client import exact_json
from changes.errors import Refusal
from changes.feeds import Change, Feed, Source, concrete, registry
from changes.log import admin_log, contexts, heads, numbering
from changes.log.record_lookup import Found, State, look_up
from changes.models import (
    Audience,
    Epoch,
    Event,
    Head,
    HeldRecord,
    OutboxRow,
    RecordState,
    SnapshotEntry,
    TakeBack,
)
from changes.pipeline import holds, latest
from changes.pipeline.events import erased_payload, fit_id
from changes.pipeline.latest import Latest
from changes.pipeline.tombstones import NO_TOMBSTONE
from changes.recovery import epochs, takebacks
from changes.utils import sql
from changes.utils.chunks import CHUNK
from changes.utils.times import model_time_of

FORGETTING = "record forgotten"
LOCK_SECONDS = 30

# Sent with the name of the `feed` and the `record`, in the transaction that erases its events.
forgotten = Signal()


class Record(NamedTuple):
    """A record as a feed's events name it."""

    feed: Feed
    label: str
    id: str

    def __str__(self) -> str:
        return f"{self.label} {self.id!r}"

    @property
    def sources(self) -> list[Source]:
        return [source for source in self.feed.sources if source.label == self.label]

    def events(self) -> QuerySet[Event]:
        return Event.objects.filter(record_id=self.id, feed=self.feed.name, record_type=self.label)


def forget(feed: Feed, model: type[Model], key: object) -> int:
    if key is None or isinstance(key, Model):
        raise Refusal("forget needs the record's key. Read it first, since delete() clears it.")
    return forget_record(record_of(feed, concrete(model)._meta.label_lower, key))


def label_of(name: str) -> str:
    """A model's label as events store it. The model may no longer exist."""
    try:
        return concrete(apps.get_model(name))._meta.label_lower
    except (LookupError, ValueError):
        return name.lower()


def record_of(feed: Feed, label: str, key: object) -> Record:
    """The `Record` for `key`: the value of the field that `track(key=)` names, or its text."""
    record = Record(feed, label, fit_id(str(key)))
    if record.events().exists():
        return record
    if not record.sources:
        tracked = ", ".join(dict.fromkeys(source.label for source in feed.sources))
        raise Refusal(f"The feed {feed.name} does not track {label[:80]!r}. It tracks: {tracked}.")
    # Normalize the key, which may have several spellings, as a UUID has.
    source = record.sources[0]
    fields = {it.attname: it for it in source.model._meta.concrete_fields}
    field = fields.get(source.model._meta.pk.attname if source.key == "pk" else source.key)
    try:
        return record._replace(id=fit_id(str(_as_stored(field, key)))) if field else record
    except ValidationError as error:
        raise Refusal(f"That is no key of {label}: {' '.join(error.messages)}") from None


def _as_stored(field: Any, key: object) -> object:
    value = field.to_python(key)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    if isinstance(field, DecimalField):
        step, exact = Decimal(1).scaleb(-field.decimal_places), field.context.copy()
        # Rounding would give another record's key.
        exact.traps[Inexact] = True
        with suppress(ArithmeticError):
            return value.quantize(step, context=exact)
    return value


def forget_record(record: Record, seconds: float = math.inf) -> int:
    """Erase a record's events, and return how many. The backlog first gets `seconds` to clear."""
    _number_backlog(record.feed, seconds)
    last_event = record.events().order_by("-position").values_list("uid")[:1]
    seen, found = list(last_event.all()), check(record)
    with backend.transactions.short(LOCK_SECONDS):
        epochs.lock_heads(record.feed.name)
        if any(part.is_outdated() for part in found) or seen != list(last_event.all()):
            raise Refusal(f"{record} was written meanwhile. Try again.")
        count = _erase_events(record, record.events())
        _erase_the_rest(record, found)
        admin_log.erase(record.label, record.id, found)
        head = Head.objects.get(feed=record.feed.name)
        note = (record.feed.name, record.label, record.id, max(head.position, sql.clock()))
        takebacks.note(FORGETTING, [orjson.dumps(note).decode()])
    return count


def check(record: Record) -> list[Found]:
    """Look the record up in each source. Raises a Refusal if it cannot be forgotten."""
    found = [look_up(source, record.id) for source in record.sources]
    for part in found:
        source = part.source
        if source.append_only and source.key == "pk" and keys.columns(source.model)[1:]:
            raise Refusal(f"{record} cannot be looked up: it is append_only, with a composite key.")
        for state in part.states.values():
            if isinstance(state, BaseException):
                cause = type(state).__name__
                raise Refusal(f"{record} may still be visible: describing it raised {cause}.")
            if _may_be_visible(state):
                raise Refusal(f"Readers can still see {record}. Delete it or hide it first.")
        if part.writes:
            raise Refusal(
                f"{record} has writes that are held, or not yet events. Try again when the status"
                " page lists it no more."
            )
        if any(last.is_in_snapshot for last in part.descriptions.values()):
            raise Refusal(f"The snapshot still has {record}. Run verify_feed --repair first.")
    return found


def other_feeds(record: Record) -> list[str]:
    """The other feeds that have events of this record. Each must forget it separately."""
    others = (record._replace(feed=feed) for feed in registry.values() if feed is not record.feed)
    return [other.feed.name for other in others if other.events().exists()]


def unerased(record: Record) -> Iterator[Event]:
    """The events that forgetting would change. Raises a Refusal if the format cannot be erased."""
    for chunk in _chunks(record.events()):
        yield from (event for event in chunk if event.payload != _erased_payload(record, event))


def _may_be_visible(state: State) -> bool:
    return state.audience != Audience.PRIVATE if isinstance(state, Change) else bool(state)


def _number_backlog(feed: Feed, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    try:
        while numbering.number(feed, min(seconds, LOCK_SECONDS)):
            if time.monotonic() > deadline:
                raise Refusal(f"The feed {feed.name} has a backlog. Try again when it has gone.")
    except DatabaseError as error:
        raise Refusal(f"Writes to the feed {feed.name} must become events first: {error}") from None


def _chunks(events: QuerySet[Event]) -> Iterator[list[Event]]:
    remaining = events = events.order_by("position")
    while chunk := list(remaining[:CHUNK]):
        yield chunk
        remaining = events.filter(position__gt=chunk[-1].position)


def _erase_events(record: Record, events: QuerySet[Event]) -> int:
    count = 0
    for chunk in _chunks(events):
        erased = [(_erased_payload(record, event), event) for event in chunk]
        rows = [(payload, event.pk) for payload, event in erased if payload != event.payload]
        latest.copy_events(record.feed.name, Q(place__in=[event.position for event in chunk]))
        for row in rows:
            sql.run("UPDATE changes_event SET payload = %s, subject = '' WHERE id = %s", row)
        contexts.erase(record.feed.name, chunk)
        count += len(rows)
    heads.revise(record.feed.name)
    forgotten.send(None, feed=record.feed.name, record=record)
    return count


def _erased_payload(record: Record, event: Event) -> str:
    feed = record.feed
    is_named = feed.snapshot or any(it.gives_states for it in record.sources)
    named = exact_json.loads(event.payload).get("record") if is_named else None
    source = named["type"] if isinstance(named, dict) and "type" in named else record.label
    try:
        return erased_payload(feed, source, record.id, event.uid, event.occurred_at, event.type)
    except Exception as error:
        message = f"The format of the feed {feed.name} has no event without data: {error!r}"
        raise Refusal(message) from None


def _erase_the_rest(record: Record, found: Collection[Found]) -> None:
    for part in found:
        row_ids = () if part.source.append_only else part.descriptions.keys() | part.states.keys()
        for last in part.descriptions.values():
            if last.place is not None:
                entries = SnapshotEntry.objects.filter(key__in=last.scope_keys.split())
                entries.filter(place=last.place).delete()
        for row_id in row_ids:
            latest.save(part.source, row_id, _erased_description(part, row_id, record.id))
    # An epoch that was started for a held record quotes the error. Cut the quote from all of this
    # model's epochs, since the row cannot always be identified any more.
    started = Epoch.objects.filter(feed=record.feed.name, reason__contains=holds.UNDESCRIBED)
    for epoch in started.filter(reason__startswith=record.label):
        start, cause, error = epoch.reason.partition(holds.UNDESCRIBED)
        Epoch.objects.filter(pk=epoch.pk).update(reason=start + cause + error.partition("(")[0])


def _erased_description(part: Found, row_id: str, record_id: str) -> Latest:
    source, last = part.source, part.descriptions.get(row_id)
    is_back = _may_be_visible(part.states.get(row_id))
    state = RecordState.RESTORED if is_back else RecordState.FORGOTTEN
    # Keep the scopes: without a snapshot, readers may have a hidden record until its deletion.
    if last and not source.feed.snapshot:
        return Latest(record_id, last.scope_keys, state, "", last.tombstone.erased())
    return Latest(record_id, "", state, "", NO_TOMBSTONE.erased())


def _repeat(note: TakeBack, before: object) -> None:
    """Forget a record again after a restore. Whatever was written since the restore stays."""
    name, label, record_id, until = orjson.loads(note.record)
    if name not in registry:
        return
    record = Record(registry[name], label, record_id)
    found = [look_up(source, record_id) for source in record.sources]
    is_earlier = Q(position__lte=until)
    # Also match by time, since a reader may have numbered restored writes already. Their events
    # have the writes' times, unless the function gives its own.
    if not any(getattr(it, "occurred_at", None) for each in found for it in each.states.values()):
        is_earlier |= Q(occurred_at__lte=model_time_of(until))
    _erase_events(record, record.events().filter(is_earlier))
    admin_log.erase(label, record_id, found, until)
    writes = [write for part in found for write in part.writes]
    is_written = any(write.written > until for write in writes)
    if is_written or record.events().exclude(is_earlier).exists():
        return
    # Drop the writes. The restore has started an epoch, so no reader needs their events.
    OutboxRow.objects.filter(pk__in=[write.id for write in writes]).delete()
    HeldRecord.objects.filter(pk__in=[write.held_by for write in writes]).delete()
    holds.schedule(name)
    _erase_the_rest(record, found)


@dataclass(frozen=True)
class Forgetting(takebacks.Kind):
    def exposed_records(self, keys: list[str], using: str = DEFAULT_DB_ALIAS) -> Iterator[Model]:
        """Yield a `TakeBack` in place of each record, whose text may be in several tables."""
        return (TakeBack(kind=self.name, record=key) for key in keys)


def _caption(note: Any) -> str:
    feed, label, record_id, _ = orjson.loads(note.record)
    return f"{label} {record_id} in the feed {feed}"


Forgetting(
    FORGETTING,
    "forgetting",
    TakeBack,
    "record",
    exposed=Q(),
    taken=Q(pk__in=()),
    repeat=_repeat,
    caption=_caption,
)
