"""Keeps readers from a state of a record that they could not have seen.

A write's image is described together with other rows as they are now. If those have changed since,
the old row may go to new readers, or the new rows to readers who have since lost the record.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from django.db import DEFAULT_DB_ALIAS
from django.db.models import ForeignKey, Model

from changes.capture import images, noticed
from changes.feeds import Source
from changes.pipeline import observation
from changes.pipeline.answers import Answers
from changes.pipeline.events import PRIVATE, PUBLIC
from changes.pipeline.later_writes import LaterWrites
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.query_reads import Rows, Trace
from changes.utils.attempts import attempt

# A feed without a snapshot observes only the code that decides who gets an event. Each process does
# so for this many writes, so that the triggers are there before a backlog needs them.
SAMPLES = 20

_sampled = Counter[Source]()


class Readers(NamedTuple):
    audience: str
    scope_keys: str


def is_in_doubt(write: LoadedWrite, given: Answers, later: LaterWrites) -> bool:
    """Whether the answers may reach readers who could not have seen what they show."""
    source, record = write.source, write.record
    if source.append_only or not isinstance(record, Model):
        return False
    own = later.own[source]
    is_mixed = bool(own.left_out) and images.was_completed(own, record)
    if not (is_mixed or observation.reads_other_rows(source)):
        return False
    it = Check(write, given, later)
    is_sample = not source.gives_states and _sampled[source] < SAMPLES
    _sampled[source] += is_sample
    if later.has_own(write):
        return it.audience_may_have_changed() or (
            it.has_lost_readers(is_mixed) and (is_mixed or it.content_may_have_changed())
        )
    # The row is the stored one, so only `previous` can show an earlier state.
    has_previous = source.takes_previous and given.change == "updated"
    if has_previous and (later.has_related(write) or is_sample or noticed.of(source).unfollowed):
        return it.audience_may_have_changed()
    if is_sample:
        it.audience_reads()
    return False


@dataclass
class Check:
    write: LoadedWrite
    given: Answers
    later: LaterWrites

    def audience_may_have_changed(self) -> bool:
        if self.write.source.publication:
            return self._declared_rows_may_have_changed(for_audience=True)
        trace = self.audience_reads()
        return not trace or bool(trace.columns) or self._may_have_changed(trace.rows)

    def content_may_have_changed(self) -> bool:
        if not (source := self.write.source).needs_instances:
            return self._declared_rows_may_have_changed(for_audience=False)
        if not (trace := self._trace(source, is_noting=source.feed.snapshot)):
            return True
        if source.feed.snapshot:
            return bool(trace.columns) or self._may_have_changed(trace.rows)
        # Here most content has no trigger. A parent that the old row names stays its readers' own.
        is_watched = partial(self.later.is_watched, self.write)
        rows = (it for it in trace.rows if is_watched(it) or not (it.field and it.field.unique))
        return self._may_have_changed(rows)

    def has_lost_readers(self, is_mixed: bool) -> bool:
        """Whether the event has readers who may not see the record as it is stored now."""
        source, event = self.write.source, self.given.state or self.given.event
        stored = self.later.stored(self.write)
        if not (event and stored) or event.audience == PRIVATE:
            return False

        def has_lost() -> bool:
            assert isinstance(stored, Model), "It cannot be read."
            readers = partial(_readers, record=stored, change="created")
            if (now := attempt(partial(readers, _sliced(source)), ...)) is ...:
                now = readers(source)
            if not isinstance(now, Readers):
                # On other feeds, None hides the values of its own write, and no more.
                return source.gives_states or is_mixed
            is_hidden = now.audience not in (event.audience, PUBLIC)
            return is_hidden or not {*event.scope_keys.split()} <= {*now.scope_keys.split()}

        return attempt(has_lost, True)

    def audience_reads(self) -> Trace | None:
        """What the function reads to decide who gets the event. None if that is not known."""
        return self._trace(_sliced(self.write.source)) or self._trace(self.write.source)

    def _declared_rows_may_have_changed(self, *, for_audience: bool) -> bool:
        record, publication = self.write.record, self.write.source.publication
        assert publication
        assert isinstance(record, Model)
        return self.later.has_related(self.write) and self._may_have_changed(
            publication.rows_read(record, for_audience=for_audience)
        )

    def _may_have_changed(self, rows: Iterable[Rows]) -> bool:
        return any(self.later.may_have_changed(self.write, it) for it in rows)

    def _trace(self, variant: Source, *, is_noting: bool = True) -> Trace | None:
        """Run the source's function or its slice, with nothing cached, so that each read shows."""
        source, change, event = self.write.source, self.given.change, self.given.event

        def trace() -> Trace | None:
            record, previous = map(self._as_copied, (self.write.record, self.write.previous))
            assert record is not None
            call = observation.StrictCall(source, record, previous, is_noting=is_noting)
            with observation.loading(source), call:
                if variant is not source:
                    _give_bare_parents(record)
                before = (previous or record) if change == "updated" else None
                readers = _readers(variant, record, change, before)
                if change != "created":
                    _readers(variant, record, "created")
            expected = Readers(event.audience, event.scope_keys) if event else None
            return call.trace if readers == expected else None

        return attempt(trace, None)

    def _as_copied(self, record: object) -> Model | None:
        if not isinstance(record, Model):
            return None
        values, own = vars(record), self.later.own[self.write.source]
        names = [name for name in own.attnames if name in values]
        return type(record).from_db(DEFAULT_DB_ALIAS, names, [values[name] for name in names])


@cache
def _sliced(source: Source) -> Source:
    return replace(source, function=source.audience_slice, prefetch_related=())


def _give_bare_parents(record: Model) -> None:
    """With only their keys loaded, so that `order.customer.pk` reads no other row."""
    for field in record._meta.concrete_fields:
        key = vars(record).get(field.attname)
        if isinstance(field, ForeignKey) and key is not None and field.target_field.primary_key:
            parent: Any = field.related_model
            if not parent._meta.parents and observation.can_defer(parent):
                bare = parent.from_db(DEFAULT_DB_ALIAS, [field.target_field.attname], [key])
                field.set_cached_value(record, bare)


def _readers(
    source: Source, record: Model, change: str, previous: Model | None = None
) -> Readers | None:
    answer = observation.describe(source, record, change, previous)
    return Readers(str(answer.audience), source.feed.scope_keys(answer)) if answer else None
