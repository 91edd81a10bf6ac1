"""Loads, describes and decides a batch of writes, a part at a time."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from django.db import DatabaseError

from changes.capture import keys
from changes.capture.outbox import Indexed, Operation, Request, Write
from changes.capture.tables import Effect, captures
from changes.feeds import Feed, Source
from changes.models import RecordState
from changes.pipeline import from_images, from_tables, latest, questions, timeouts
from changes.pipeline.answers import Answers
from changes.pipeline.decisions import Decision, Deletion, NoAnswer, decide
from changes.pipeline.environment import describing
from changes.pipeline.events import NewEvent
from changes.pipeline.holds import HoldChanges, Holds
from changes.pipeline.later_writes import LaterWrites
from changes.pipeline.latest import Latest
from changes.pipeline.loaded_writes import Loaded, LoadedWrite
from changes.pipeline.timeouts import NotTried, TimeLimit, TooSlow
from changes.utils.attempts import attempt

# How many outbox rows are loaded, and then stored, together.
PART = 1000

Descriptions = dict[str, Latest | None]


@dataclass(slots=True)
class Draft:
    """What a part of a batch comes to. It holds good while the `old` descriptions are unchanged."""

    # The indexes of the batch's writes that it finishes.
    span: range
    # Each after its outbox row and the label of its record's model.
    events: list[tuple[Write, str, NewEvent]] = field(default_factory=list)
    # Latest descriptions by row id: those that it was decided from, and those that replace them.
    old: dict[Source, Descriptions] = field(default_factory=dict)
    new: dict[Source, Descriptions] = field(default_factory=dict)
    # For later batches.
    requests: list[tuple[Source, Request]] = field(default_factory=list)
    repairs: list[Source] = field(default_factory=list)
    wants_audit: bool = False
    holds: HoldChanges = field(default_factory=HoldChanges)
    # `TimeLimit.lost` as JSON. None leaves the head's as it is.
    slow_seconds: str | None = None


@dataclass(slots=True)
class Step:
    """A loaded write that has been decided."""

    write: LoadedWrite
    given: Answers | NoAnswer
    decision: Decision
    events: Sequence[NewEvent]


@dataclass
class Drafter:
    """Call it inside one database snapshot, which shows nothing that its own drafts change."""

    feed: Feed
    writes: Sequence[Write]
    holds: Holds
    limit: TimeLimit
    # Whether every record that readers hold has a latest description.
    knows_all: bool
    is_filling: bool
    has_holds: bool

    def __post_init__(self) -> None:
        # The latest description of each record so far. None for one that has none.
        self.current = defaultdict[Source, Descriptions](dict)
        self.indexes: dict[int, int | None] = {}
        self.later = LaterWrites(self.writes)

    def drafts(self, seconds: float) -> Iterator[Draft]:
        """At least one. They cover all the writes, or as many as there is time for."""
        deadline, start = time.monotonic() + seconds, 0
        while True:
            stop = min(start + PART, len(self.writes))
            with describing(self.feed):
                draft = self._draft(range(start, stop), seconds)
            yield draft
            if (start := draft.span.stop) == len(self.writes) or time.monotonic() > deadline:
                return

    def _draft(self, span: range, seconds: float) -> Draft:
        loaded = {
            source: self._load(source, rows) for source, rows in self._by_source(span).items()
        }
        writes = sorted(chain(*(it.writes for it in loaded.values())), key=attrgetter("index"))
        old = {s: self._look_up(s, [w.row_id for w in it.writes]) for s, it in loaded.items()}
        if self.has_holds:
            self.holds.look_up(writes)
        steps = self._steps(writes, seconds)
        done = steps[-1].write.index + 1 if len(steps) < len(writes) else span.stop
        if len(steps) < len(writes):
            reached = {step.write.row_id for step in steps}
            old = {s: {id: it[id] for id in it.keys() & reached} for s, it in old.items()}

        draft = Draft(range(span.start, done), old=old)
        for step in steps:
            for event in step.events:
                draft.events.append((step.write.cause, step.write.source.label, event))
            if step.write.follow_ups and step.given is not NoAnswer.HELD:
                self._request(draft, step.write, step.write.follow_ups)
        # Some of their outbox rows are finished, though they were not reached themselves.
        for write in writes[len(steps) :]:
            self._request(draft, write, write.requests_for_rows(done))
        for source, it in loaded.items():
            draft.requests += [(source, request) for index, request in it.overflow if index < done]
            draft.wants_audit |= it.wants_audit
            draft.repairs += [] if it.is_traced else [source]
            if source.key != "pk":
                self._mend_taken_keys(draft, source, steps)
            current = self.current[source]
            draft.new[source] = {
                id: current[id] for id, was in old[source].items() if current[id] != was
            }
        draft.holds = self.holds.take_changes(done)
        return draft

    def _by_source(self, span: range) -> dict[Source, list[Indexed]]:
        groups = defaultdict[str, list[Indexed]](list)
        for index, write in enumerate(self.writes[span.start : span.stop], span.start):
            if write.operation != Operation.CONFLICT:
                groups[write.source].append((index, write))
        sources = {source.name: source for source in self.feed.sources}
        if unknown := groups.keys() - sources.keys():
            raise DatabaseError(
                f"The outbox holds a write to {min(unknown)}, which this code does not track. "
                "Restart with the code that does, or run manage.py migrate to drop it."
            )
        return {sources[name]: rows for name, rows in groups.items()}

    def _load(self, source: Source, rows: Sequence[Indexed]) -> Loaded:
        """Give each outbox row to the loader that can handle it."""
        own, knows_all = captures(source)[""], self.knows_all and not source.append_only
        imaged, others, giving_up = list[Indexed](), list[Indexed](), list[LoadedWrite]()
        for row in rows:
            index, write = row
            has_image = from_images.can_load(own, write)
            self.indexes[write.id] = index if has_image else None
            if has_image:
                imaged.append(row)
            elif write.operation != Operation.GIVE_UP:
                others.append(row)
            else:
                start = (source, write.row_key, index, write, write.operation)
                giving_up.append(LoadedWrite(*start, None, None, None, knows_all, (), is_own=False))
        options = {"knows_all": knows_all, "with_relations": not self.limit.is_spent(source)}
        first = from_images.load(own, imaged, **options)
        self.later.expect(own, first)
        rest = from_tables.load(own, others, self.indexes, self.current[source], first, **options)
        audited = {it.link for it in captures(source).values() if it.effect is Effect.AUDIT}
        wants_audit = any(write.link in audited for _, write in others)
        return Loaded(
            [*first, *rest.writes, *giving_up], rest.overflow, rest.is_traced, wants_audit
        )

    def _look_up(self, source: Source, row_ids: Sequence[str]) -> Descriptions:
        current = self.current[source]
        unseen: Descriptions = {row_id: None for row_id in row_ids if row_id not in current}
        current.update(unseen | latest.load(source, unseen))
        return {row_id: current[row_id] for row_id in row_ids}

    def _steps(self, writes: Sequence[LoadedWrite], seconds: float) -> list[Step]:
        """For as many writes as there is time for, but at least one."""
        steps, current, deadline = list[Step](), self.current, time.monotonic() + seconds

        def in_time() -> Iterator[LoadedWrite]:
            for write in writes:
                yield write
                if time.monotonic() > deadline:
                    return

        def collect(write: LoadedWrite, result: Step | BaseException) -> None:
            steps.append(step := self._settle(write, result))
            if not (write.source.append_only or keys.is_too_long(write.row_id)):
                current[write.source][write.row_id] = step.decision.latest

        def is_safe(write: LoadedWrite) -> bool:
            return write.source.is_self_contained or not questions.calls_function(
                write, current[write.source][write.row_id]
            )

        def is_late(write: LoadedWrite, so_far: float) -> bool:
            return self.limit.is_over(write.source, so_far)

        timeouts.call_each(self.feed, in_time(), self._describe, collect, is_late, is_safe)
        return steps

    def _describe(self, write: LoadedWrite) -> Step:
        """It may be abandoned in mid-call and still return later, so it changes nothing."""
        last, holds = self.current[write.source][write.row_id], self.holds
        if holds.blocked and holds.is_held(write):
            if not holds.may_overtake(write, calls_function=questions.calls_function(write, last)):
                return self._step(write, last, NoAnswer.HELD)
        elif write.operation == Operation.GIVE_UP:
            return self._step(write, last, NoAnswer.SUPERSEDED)
        if self.limit.is_spent(write.source) and questions.calls_function(write, last):
            raise NotTried("Other records of its model were slow.")
        return self._step(write, *questions.describe(write, last, self.later))

    def _step(self, write: LoadedWrite, last: Latest | None, given: Answers | NoAnswer) -> Step:
        decision, events = decide(write, last, given, self.is_filling), list[NewEvent]()
        for it in decision.events:
            if (
                event := it.event(write.source, write.write.time)
                if isinstance(it, Deletion)
                else it
            ):
                events.append(event)
        return Step(write, given, decision, events)

    def _settle(self, write: LoadedWrite, result: Step | BaseException) -> Step:
        """Tell the holds how a write went, and let them say what becomes of one that failed."""
        if not isinstance(result, Step):
            error = result
        elif result.decision.error:
            error = result.decision.error
        else:
            if self.holds.records:
                self._note_outcome(result)
            return result
        last = self.current[write.source][write.row_id]
        if not _is_dispensable(write, last, error) and self.holds.fail(write, error):
            return self._step(write, last, NoAnswer.HELD)
        return result if isinstance(result, Step) else self._step(write, last, NoAnswer.DROPPED)

    def _note_outcome(self, step: Step) -> None:
        write = step.write
        if step.given is NoAnswer.HELD:
            self.holds.wait(write)
        elif step.given is NoAnswer.NOT_NEEDED and write.operation == Operation.GIVE_UP:
            self.holds.give_up(write)
        elif isinstance(step.given, Answers) or (
            step.given is NoAnswer.NOT_NEEDED and write.operation == Operation.DELETE
        ):
            self.holds.succeed(write)

    def _request(self, draft: Draft, write: LoadedWrite, operations: Sequence[str]) -> None:
        requests = (Request(it, write.row_id, cause=write.cause) for it in operations)
        draft.requests += [(write.source, it) for it in requests]

    def _mend_taken_keys(self, draft: Draft, source: Source, steps: Sequence[Step]) -> None:
        """Announce again each row that now has a key which readers were just told to delete.

        That happens when two records swap their `key` field.
        """
        deleted = set[str]()
        for step in (it for it in steps if it.write.source is source):
            is_deletion = getattr(step.given, "change", "") == "deleted"
            for it in step.decision.events:
                if isinstance(it, Deletion):
                    deleted.update(() if it.left else [it.last.record_id])
                elif not it.scoped_only:
                    (deleted.add if is_deletion else deleted.discard)(it.record_id)

        def find() -> list[str]:
            holders = source.records().filter(**{f"{source.key}__in": deleted})
            return [keys.row_id(source.model, it) for it in holders.values_list(*columns)]

        columns, current = keys.columns(source.model), self.current[source]
        for row_id, last in self._look_up(source, attempt(find, []) if deleted else []).items():
            if last and last.record_id in deleted:
                draft.old[source].setdefault(row_id, last)
                current[row_id] = last._replace(state=RecordState.LOST, digest="")
                draft.requests.append((source, Request(Operation.UPDATE, row_id)))


def _is_dispensable(write: LoadedWrite, last: Latest | None, error: BaseException) -> bool:
    """A fill gives no event. Nor need a repair, once an epoch has been started for its record."""
    if isinstance(error, TooSlow):
        return False
    has_resynced = last and last.state == RecordState.FAILED and not write.source.feed.snapshot
    return write.operation == Operation.FILL or bool(
        has_resynced and write.operation == Operation.COMPARE
    )
