"""Keeps an old row from readers who could not have seen it.

A write's image is described together with other rows as they are now. If those decide who gets the
event, and have changed since the write, the event may go to the wrong readers.
"""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import ForeignKey, Model

from changes.capture import images, keys, noticed
from changes.capture.tables import captures
from changes.feeds import Source
from changes.pipeline import observation
from changes.pipeline.answers import Answers
from changes.pipeline.later_writes import LaterWrites
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.query_reads import Trace
from changes.utils.attempts import attempt

# A feed without a snapshot observes only the code that decides who gets an event. Each process does
# so for this many writes, so that the triggers are there before a backlog needs them.
SAMPLES = 20

# An event's audience and scope keys. None if there is no event.
Readers = tuple[str, str] | None

_sampled = Counter[Source]()


def is_in_doubt(write: LoadedWrite, given: Answers, later: LaterWrites) -> bool:
    """Whether the answers may show an earlier state of the row to readers who never had it."""
    source, record = write.source, write.record
    if source.append_only or not isinstance(record, Model):
        return False
    own = captures(source)[""]
    is_mixed = bool(own.left_out) and images.was_completed(own, record)
    if not (is_mixed or observation.reads_other_rows(source)):
        return False
    is_replaced = later.has_own(write)
    if is_replaced and is_mixed and _has_other_readers_now(source, record):
        return True
    is_sample = not source.feed.snapshot and _sampled[source] < SAMPLES
    has_previous = source.takes_previous and given.change == "updated"
    is_at_risk = is_replaced or (
        has_previous
        and (later.has_related(write) or is_sample or bool(noticed.of(source).unfollowed))
    )
    if not (is_at_risk or is_sample):
        return False
    _sampled[source] += 1
    if not (trace := _audience_reads(write, given)):
        return is_at_risk
    has_changed = partial(later.may_have_changed, write)
    return is_at_risk and (bool(trace.columns) or any(map(has_changed, trace.rows)))


def _audience_reads(write: LoadedWrite, given: Answers) -> Trace | None:
    """What the function reads to decide who gets the write's event. None if that is not known."""
    source, event = write.source, given.event
    expected = (event.audience, event.scope_keys) if event else None

    def trace_of(variant: Source) -> Trace | None:
        # With nothing cached, so that each read makes a query.
        record, previous = (_as_copied(source, it) for it in (write.record, write.previous))
        assert record is not None
        with observation.loading(source), observation.StrictCall(source, record, previous) as call:
            if variant is not source:
                _give_bare_parents(record)
            previous = (previous or record) if given.change == "updated" else None
            readers = _readers(variant, record, given.change, previous)
            if given.change != "created":
                _readers(variant, record, "created")
        return call.trace if readers == expected else None

    sliced = attempt(partial(trace_of, _sliced(source)), None)
    return sliced or attempt(partial(trace_of, source), None)


@cache
def _sliced(source: Source) -> Source:
    return replace(source, function=source.audience_slice, prefetch_related=())


def _as_copied(source: Source, record: object) -> Model | None:
    if not isinstance(record, Model):
        return None
    names = [name for name in captures(source)[""].attnames if name in vars(record)]
    return source.model.from_db(DEFAULT_DB_ALIAS, names, [vars(record)[name] for name in names])


def _give_bare_parents(record: Model) -> None:
    """With only their keys loaded, so that `order.customer.pk` reads no other row."""
    for field in record._meta.concrete_fields:
        key = vars(record).get(field.attname)
        if isinstance(field, ForeignKey) and key is not None and field.target_field.primary_key:
            parent: Any = field.related_model
            if not parent._meta.parents:
                bare = parent.from_db(DEFAULT_DB_ALIAS, [field.target_field.attname], [key])
                field.set_cached_value(record, bare)


def _has_other_readers_now(source: Source, record: Model) -> bool:
    """For an image that has been completed from the stored row."""

    def differ() -> bool:
        stored = keys.having(source.records(), [keys.key_of(source.model, record)]).get()
        return _readers(source, record, "created") != _readers(source, stored, "created")

    return attempt(differ, True)


def _readers(source: Source, record: Model, change: str, previous: Model | None = None) -> Readers:
    answer = observation.describe(source, record, change, previous)
    return (str(answer.audience), source.feed.scope_keys(answer)) if answer else None
