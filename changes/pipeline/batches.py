"""Loads, describes and compares a batch of writes. It stores nothing."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from django.db import DatabaseError, Error

from changes.capture import keys
from changes.capture.outbox import Operation, Request, Write
from changes.capture.tables import captures
from changes.feeds import Feed, Source
from changes.pipeline import from_images, from_tables, latest
from changes.pipeline.comparing import Effect, compare
from changes.pipeline.describing import Described, NewEvent, attempt, project_defaults
from changes.pipeline.latest import Latest, NoDigest
from changes.pipeline.loading import Failed, Indexed, Loaded, LoadedWrite, Skipped


@dataclass(frozen=True, slots=True)
class SourceResult:
    """What a batch changes for one source, apart from its events."""

    source: Source
    # Latest descriptions by row id: those that were stored, and those that replace them.
    old: Mapping[str, Latest]
    new: Mapping[str, Latest | None]
    # For later batches. It may be too long to hold at once.
    requests: Iterable[Request] | None
    needs_repair: bool


@dataclass(frozen=True, slots=True)
class Result:
    # How many of the batch's writes are finished. The time may not have been enough for all.
    done: int
    # Each after the label of its record's model.
    events: Sequence[tuple[str, NewEvent]]
    sources: Sequence[SourceResult]
    # The name of each record that could not be described, with the error.
    failures: Sequence[tuple[str, Exception]]


@dataclass(frozen=True, slots=True)
class Step:
    """A loaded write that has been through the pipeline."""

    write: LoadedWrite
    effect: Effect
    retry: Sequence[str] = ()


@project_defaults()
def process(
    feed: Feed,
    writes: Sequence[Write],
    ahead: Mapping[Write, Described],
    *,
    seconds: float,
    knows_all: bool,
    is_filling: bool,
) -> Result:
    """Work out the events of these writes, or of as many as `seconds` allow.

    The caller holds the lock of the feed's head, so no latest description changes meanwhile.
    `knows_all` says whether every record that readers hold has one.
    """
    deadline = time.monotonic() + seconds
    groups = _by_source(feed, writes)
    loaded = {source: load(source, group, ahead, knows_all) for source, group in groups.items()}
    old = {s: latest.load(s, {write.row_id for write in it.writes}) for s, it in loaded.items()}
    current: dict[Source, dict[str, Latest | None]] = {s: dict(it) for s, it in old.items()}

    steps, done = list[Step](), len(writes)
    for write in sorted(chain(*(it.writes for it in loaded.values())), key=lambda it: it.index):
        if steps and time.monotonic() > deadline:
            done = steps[-1].write.index + 1
            break
        steps.append(step := _step(write, current[write.source].get(write.row_id), is_filling))
        if not (write.source.append_only or keys.is_too_long(write.row_id)):
            current[write.source][write.row_id] = step.effect.latest

    return Result(
        done,
        [(it.write.source.label, event) for it in steps for event, _ in it.effect.events],
        [_sum_up(s, loaded[s], steps, done, old[s], current[s]) for s in loaded],
        [
            (f"{it.write.source.label} {it.write.row_id[:200]!r}", it.effect.error)
            for it in steps
            if it.effect.error
        ],
    )


def load(
    source: Source, writes: Sequence[Indexed], ahead: Mapping[Write, Described], knows_all: bool
) -> Loaded:
    """Give each write to the loader that can describe it."""
    own, knows_all = captures(source)[""], knows_all and not source.append_only
    imaged, others = list[Indexed](), list[Indexed]()
    for index, write in writes:
        (imaged if from_images.can_load(own, write) else others).append((index, write))
    rest = from_tables.load(source, others, {write.id: n for n, write in writes}, knows_all)
    first = from_images.load(own, imaged, ahead, knows_all)
    return Loaded([*first, *rest.writes], rest.overflow, rest.is_traced)


@project_defaults()
def describe_ahead(feed: Feed, writes: Sequence[Write], seconds: float) -> dict[Write, Described]:
    """Describe the writes that have a whole image. That depends on no order, and needs no lock."""
    found: dict[Write, Described] = {}
    deadline = time.monotonic() + seconds
    written = [write for write in writes if write.new_image and not write.described]
    for source, group in _by_source(feed, written).items():
        own = captures(source)[""]
        imaged = [(index, write) for index, write in group if from_images.can_load(own, write)]
        for write in from_images.load(own, imaged, {}, knows_all=False):
            if time.monotonic() > deadline:
                return found
            if (described := attempt(write.describe_images, None)) and not write.mixes_states():
                found[write.write] = described
    return found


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


def _step(write: LoadedWrite, last: Latest | None, is_filling: bool) -> Step:
    try:
        outcome = write.describe(last)
        retry = outcome.retry if isinstance(outcome, Skipped) else ()
        return Step(write, compare(write, last, outcome, is_filling), retry)
    except Error:
        raise
    except Exception as error:
        return Step(write, compare(write, last, Failed(error, write.row_id), is_filling))


def _sum_up(
    source: Source,
    loaded: Loaded,
    steps: Sequence[Step],
    done: int,
    old: Mapping[str, Latest],
    current: Mapping[str, Latest | None],
) -> SourceResult:
    steps = [step for step in steps if step.write.source is source]
    described = {id(step.write) for step in steps}
    requests = [Request(it, step.write.row_id) for step in steps for it in step.retry]
    for write in loaded.writes:
        operations = write.follow_ups(was_described=id(write) in described, done=done)
        requests += [Request(operation, write.row_id) for operation in operations]

    holders, deleted_ids = _holders_of_deleted_keys(source, steps)
    old = latest.load(source, holders) | dict(old)
    new = {row_id: it for row_id, it in current.items() if it != old.get(row_id)}
    for row_id in holders:
        if (it := new.get(row_id, old.get(row_id))) and it.record_id in deleted_ids:
            new[row_id] = it._replace(digest=NoDigest.LOST)
            requests.append(Request(Operation.UPDATE, row_id))

    overflow = [more for index, more in loaded.overflow if index < done]
    later = chain(requests, *overflow) if requests or overflow else None
    return SourceResult(source, old, new, later, needs_repair=not loaded.is_traced)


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
        return [keys.row_id_of(source.model, record) for record in holders]

    return attempt(find, []), deleted_ids
