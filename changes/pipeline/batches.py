"""Loads, describes and compares a batch of writes. It stores nothing."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TypeVar

from django.db import DatabaseError

from changes.capture import keys
from changes.capture.outbox import Operation, Request, Write
from changes.capture.tables import captures
from changes.feeds import Feed, Source
from changes.pipeline import decisions, from_images, from_tables, holds, latest, timeouts
from changes.pipeline.answers import Described, NewEvent, attempt, project_defaults
from changes.pipeline.decisions import Effect
from changes.pipeline.from_images import Ahead, ImageWrite
from changes.pipeline.holds import Holds, Verdict
from changes.pipeline.latest import Latest, NoDigest
from changes.pipeline.loaded_writes import Indexed, Loaded, LoadedWrite, Skipped
from changes.utils.immutable import immutable
from changes.utils.times import time_of

T = TypeVar("T")


@immutable
class SourceResult:
    """What a batch changes for one source, apart from its events."""

    source: Source
    # Latest descriptions by row id: those that were stored, and those that replace them.
    old: Mapping[str, Latest]
    new: Mapping[str, Latest | None]
    # For later batches.
    requests: Sequence[Request]
    needs_repair: bool


@immutable
class Result:
    # How many of the batch's writes are finished. The time may not have been enough for all.
    done: int
    # Each after the label of its record's model.
    events: Sequence[tuple[str, NewEvent]]
    sources: Sequence[SourceResult]
    holds: Holds


@immutable
class Step:
    """A loaded write that has been through the pipeline."""

    write: LoadedWrite
    effect: Effect
    skipped: Skipped | None = None
    is_held: bool = False


@immutable
class Draft:
    """A batch that has been described. It holds good while the `old` descriptions are unchanged."""

    done: int
    loaded: Mapping[Source, Loaded]
    steps: Sequence[Step]
    old: Mapping[Source, Mapping[str, Latest]]
    current: Mapping[Source, Mapping[str, Latest | None]]
    holds: Holds

    def is_outdated(self) -> bool:
        return self.old != _latest_of(self.loaded)


@project_defaults()
def load_all(
    feed: Feed, writes: Sequence[Write], ahead: Ahead, *, knows_all: bool
) -> dict[Source, Loaded]:
    """`knows_all` says whether every record that readers hold has a latest description."""
    groups = _by_source(feed, writes)
    return {source: load(source, group, ahead, knows_all) for source, group in groups.items()}


def writes_of(loaded: Mapping[Source, Loaded]) -> list[LoadedWrite]:
    return sorted(chain(*(it.writes for it in loaded.values())), key=lambda it: it.index)


def describe(
    loaded: Mapping[Source, Loaded],
    count: int,
    held: Holds,
    *,
    seconds: float,
    seconds_each: float,
    is_filling: bool,
) -> Draft:
    """Work out the events of a batch of `count` writes, or of as many as `seconds` allow."""
    old, writes, steps = _latest_of(loaded), writes_of(loaded), list[Step]()
    current: dict[Source, dict[str, Latest | None]] = {s: dict(it) for s, it in old.items()}

    def call(write: LoadedWrite) -> Step | None:
        if held.must_wait(write):
            return None
        outcome = write.describe(last := current[write.source].get(write.row_id))
        skipped = outcome if isinstance(outcome, Skipped) else None
        return Step(write, decisions.compare(write, last, outcome, is_filling), skipped)

    def collect(write: LoadedWrite, result: Step | BaseException | None) -> None:
        steps.append(step := _settle(write, current[write.source].get(write.row_id), result, held))
        if not (write.source.append_only or keys.is_too_long(write.row_id)):
            current[write.source][write.row_id] = step.effect.latest

    def is_safe(write: LoadedWrite) -> bool:
        return write.is_described(current[write.source].get(write.row_id))

    timeouts.call_each(_within(seconds, writes), call, collect, seconds_each, is_safe)
    done = steps[-1].write.index + 1 if len(steps) < len(writes) else count
    return Draft(done, loaded, steps, old, current, held)


@project_defaults()
def sum_up(draft: Draft) -> Result:
    """The caller holds the lock of the feed's head, so no latest description changes meanwhile."""
    events = [(it.write.source.label, event) for it in draft.steps for event, _ in it.effect.events]
    return Result(draft.done, events, [_sum_up(s, draft) for s in draft.loaded], draft.holds)


def load(source: Source, writes: Sequence[Indexed], ahead: Ahead, knows_all: bool) -> Loaded:
    """Give each write to the loader that can describe it."""
    own, knows_all = captures(source)[""], knows_all and not source.append_only
    imaged, others = list[Indexed](), list[Indexed]()
    for index, write in writes:
        (imaged if from_images.can_load(own, write) else others).append((index, write))
    rest = from_tables.load(source, others, {write.id: n for n, write in writes}, knows_all)
    first = from_images.load(own, imaged, ahead, knows_all)
    return Loaded([*first, *rest.writes], rest.overflow, rest.is_traced)


@project_defaults()
def describe_ahead(feed: Feed, writes: Sequence[Write], seconds: float) -> Ahead:
    """Describe the writes that have a whole image. That depends on no order, and needs no lock."""
    loaded = list[ImageWrite]()
    written = [write for write in writes if write.new_image and not write.described]
    for source, group in _by_source(feed, written).items():
        own = captures(source)[""]
        imaged = [(index, write) for index, write in group if from_images.can_load(own, write)]
        loaded += from_images.load(own, imaged, {}, knows_all=False)
    held = Holds(feed, holds.stored(feed, loaded), now=0)
    found: dict[Write, Described | BaseException] = {}

    def collect(write: ImageWrite, result: Described | BaseException) -> None:
        if isinstance(result, BaseException) or not write.mixes_states():
            found[write.write] = result

    free = _within(seconds, (write for write in loaded if not held.must_wait(write)))
    timeouts.call_each(free, ImageWrite.describe_images, collect, timeouts.SECONDS)
    return found


def _within(seconds: float, items: Iterable[T]) -> Iterator[T]:
    """As many as there is time for, but at least one."""
    deadline = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


def _latest_of(loaded: Mapping[Source, Loaded]) -> dict[Source, dict[str, Latest]]:
    return {s: latest.load(s, {write.row_id for write in it.writes}) for s, it in loaded.items()}


def _by_source(feed: Feed, writes: Sequence[Write]) -> dict[Source, list[Indexed]]:
    sources = {source.name: source for source in feed.sources}
    groups = defaultdict(list)
    for index, write in enumerate(writes):
        if write.source not in sources:
            raise DatabaseError(
                f"The outbox holds a write to {write.source}, which this code does not track. "
                "Restart with the code that does, or run manage.py migrate to drop it."
            )
        if write.operation != Operation.CONFLICT:
            groups[sources[write.source]].append((index, write))
    return groups


def _settle(
    write: LoadedWrite, last: Latest | None, result: Step | BaseException | None, held: Holds
) -> Step:
    """Tell the holds how a write went, and let them say what becomes of one that failed."""
    if result is None:
        held.wait(write)
        return Step(write, Effect((), last), is_held=True)
    if isinstance(result, BaseException):
        error, without_it = result, Step(write, decisions.of_dropped(write, last))
    elif result.effect.error:
        error, without_it = result.effect.error, result
    else:
        if not result.skipped:
            held.succeed(write)
        return result
    verdict = Verdict.DROP if write.is_dispensable(last) else held.fail(write, error)
    if verdict is Verdict.DROP:
        return without_it
    if verdict is Verdict.DELETE:
        return Step(write, decisions.of_overdue(write, last, time_of(held.now)), is_held=True)
    return Step(write, decisions.of_held(write, last), is_held=True)


def _sum_up(source: Source, draft: Draft) -> SourceResult:
    loaded, old, current = draft.loaded[source], draft.old[source], draft.current[source]
    steps, done = [step for step in draft.steps if step.write.source is source], draft.done
    is_held = {id(step.write): step.is_held for step in steps}
    requests = [Request(o, it.write.row_id) for it in steps if it.skipped for o in it.skipped.retry]
    for write in loaded.writes:
        if not is_held.get(id(write)):
            operations = write.follow_ups(was_described=id(write) in is_held, done=done)
            requests += [Request(operation, write.row_id) for operation in operations]

    holders, deleted_ids = _holders_of_deleted_keys(source, steps)
    old = latest.load(source, holders) | dict(old)
    new = {row_id: it for row_id, it in current.items() if it != old.get(row_id)}
    for row_id in holders:
        if (it := new.get(row_id, old.get(row_id))) and it.record_id in deleted_ids:
            new[row_id] = it._replace(digest=NoDigest.LOST)
            requests.append(Request(Operation.UPDATE, row_id))

    requests += [request for index, request in loaded.overflow if index < done]
    return SourceResult(source, old, new, requests, needs_repair=not loaded.is_traced)


def _holders_of_deleted_keys(source: Source, steps: Sequence[Step]) -> tuple[list[str], set[str]]:
    """The rows that now have a key which readers were just told to delete, and those keys.

    That happens when two records swap their `key` field.
    """
    if source.key == "pk":
        return [], set()
    events = [pair for step in steps for pair in step.effect.events if not pair[0].scoped_only]
    last_changes = {event.record_id: change for event, change in events}
    deleted_ids = {record_id for record_id, change in last_changes.items() if change == "deleted"}

    def find() -> list[str]:
        holders = source.records().filter(**{f"{source.key}__in": deleted_ids})
        found = holders.values_list(*keys.columns(source.model))
        return [keys.row_id(source.model, key) for key in found]

    return attempt(find, []) if deleted_ids else [], deleted_ids
