"""An audit is a repair in the background, which takes little time and keeps its place."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any

from changes import claims
from changes.backends import backend
from changes.capture import noticed
from changes.client import exact_json
from changes.errors import Refusal
from changes.feeds import Feed, Source, registry
from changes.log import noticing, numbering, repairs, rewrites, status
from changes.log.repairs import Fault, Finding, Place
from changes.models import Audit, Event, HeldRecord
from changes.pipeline import holds, latest
from changes.utils import sql
from changes.utils.json import differing_keys, to_exact_json
from changes.utils.times import SECOND, UNIX_EPOCH, time_of

logger = logging.getLogger(__name__)

# A step is kept short, since other threads wait for Python's lock meanwhile. The pause after it
# is this many times as long.
STEP_SECONDS, PAUSE_FACTOR = 0.025, 10
FEWEST_RECORDS, MOST_RECORDS = 10, 1000
# One process audits at a time, so that all together stay within the budget.
CLAIM, RENEW_SECONDS = 10 * SECOND, 2.0
IDLE_SECONDS = 1.0
MOST_KEYS = 20
CORRECTIONS = {Fault.DIFFERENT, Fault.UNANNOUNCED, Fault.UNLISTED, Fault.LISTED, Fault.GONE}


@dataclass
class Progress:
    """Stored in `Audit.progress`, and at the end in `Audit.last`."""

    # The names of the sources that are still to be audited, and a `repairs.Place` in the first.
    sources: list[str]
    place: Sequence[Any] = Place()
    compared: int = 0
    corrected: int = 0
    # The keys of `data` in which corrected records differed.
    keys: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class AuditStatus:
    ended_at: datetime | None
    last: Progress | None
    current: Progress | None
    is_requested: bool


def status_of(feed: Feed) -> AuditStatus:
    row = Audit.objects.filter(feed=feed.name).first() or Audit()
    last, current = (it and Progress(**it) for it in (row.last, row.progress))
    ended_at = time_of(row.ended_at) if row.ended_at else None
    return AuditStatus(ended_at, last, current, row.is_requested)


def is_needed() -> bool:
    return any(feed.snapshot for feed in registry.values())


def run(stop: threading.Event) -> None:
    """For `upkeep`: work on the audits that are due, until none is."""
    if not due():
        _pause(stop, IDLE_SECONDS)
        return
    sizes, refusals = dict[Feed, int](), dict[Feed, Refusal]()
    with claims.claimed("audit", CLAIM, numbering.TIMEOUT) as claim:
        while claim and not stop.is_set():
            started = time.monotonic()
            if not (feeds := [feed for feed in due() if feed not in refusals]):
                break
            for feed in feeds:
                try:
                    sizes[feed] = _timed_step(feed, sizes.get(feed, FEWEST_RECORDS))
                except Refusal as refusal:
                    refusals[feed] = refusal
            wake_at = (now := time.monotonic()) + PAUSE_FACTOR * (now - started)
            while (left := wake_at - time.monotonic()) > 0:
                if not claim.renew() or _pause(stop, min(left, RENEW_SECONDS)):
                    return
    if refusals or not claim:
        _pause(stop, IDLE_SECONDS)
    for first in refusals.values():
        raise first


def _pause(stop: threading.Event, seconds: float) -> bool:
    backend.connections.release()
    return stop.wait(seconds)


def run_for(seconds: float) -> None:
    """For a command: work on the audits that are due, and leave the rest to its next run."""
    if due():
        timer = threading.Timer(seconds, (stop := threading.Event()).set)
        timer.start()
        try:
            run(stop)
        finally:
            timer.cancel()


def _timed_step(feed: Feed, size: int) -> int:
    """Returns the size for the next step."""
    started = time.monotonic()
    step(feed, size)
    factor = STEP_SECONDS / (time.monotonic() - started)
    return min(max(round(size * min(max(factor, 0.5), 2)), FEWEST_RECORDS), MOST_RECORDS)


def due() -> list[Feed]:
    """The feeds whose audit this process may work on now."""
    rows, now = Audit.objects.in_bulk(), sql.clock()

    def is_due(feed: Feed, row: Audit | None) -> bool:
        if not row or row.progress or row.is_requested:
            return bool(row)
        age = timedelta(microseconds=abs(now - (row.ended_at or 0)))
        return feed.audit is not None and age >= feed.audit

    return [
        feed
        for feed in registry.values()
        if feed.snapshot and is_due(feed, rows.get(feed.name))
        # A repair that has been asked for is quicker, and would make the audit's count wrong.
        if rewrites.may_repair(feed.sources) and not status.repairs_of(feed)
    ]


def step(feed: Feed, size: int) -> bool:
    """Audit some records, beginning a new audit if none is under way. False once it has ended."""
    stored = Audit.objects.filter(feed=feed.name)
    if saved := stored.values_list("progress", flat=True).get():
        it = Progress(**saved)
    else:
        it = Progress([source.name for source in feed.sources if rewrites.has_table(source)])
        # A request from now on may concern records that have been passed, so it gets another audit.
        stored.update(is_requested=False, progress=asdict(it))
    noticed.load()
    place = None
    if source := next((one for one in feed.sources if [one.name] == it.sources[:1]), None):
        repairs.check_access(source)
        found, count, place = repairs.look_at(source, Place(*it.place), size)
        it.compared += count
        _correct(source, found, it)
        noticing.save_and_follow(feed)
    it.sources, it.place = it.sources[0 if place else 1 :], place or Place()
    if it.sources:
        stored.update(progress=asdict(it))
        return True
    stored.update(progress=None, last=asdict(it), ended_at=sql.clock())
    if it.corrected:
        message = "The audit of the feed %s has corrected %d records. Keys that differed: %s"
        logger.warning(message, feed.name, it.corrected, repr(it.keys))
    return False


def _correct(source: Source, found: Sequence[Finding], progress: Progress) -> None:
    if not found:
        return
    # A write may have been waiting for its event. Held records have retries of their own.
    numbering.try_number(source.feed)
    ids = {holds.id_of(source, it.row_id): it.row_id for it in found}
    for id in HeldRecord.objects.filter(pk__in=ids).values_list("pk", flat=True):
        del ids[id]
    before = latest.load(source, ids.values())
    found = repairs.look_again(source, list(ids.values()))
    wrong = [it for it in found if it.fault in CORRECTIONS]
    # A record that was written during the second look gets a new description, and so is left out.
    numbering.try_number(source.feed)
    known = latest.load(source, ids.values())
    wrong = [it for it in wrong if known.get(it.row_id) == before.get(it.row_id)]
    keys = {*progress.keys, *_differing_keys(source, wrong, known)}
    progress.corrected, progress.keys = progress.corrected + len(wrong), sorted(keys)[:MOST_KEYS]
    repairs.correct(source, found)


def _differing_keys(
    source: Source, found: Sequence[Finding], known: dict[str, latest.Latest]
) -> Iterator[str]:
    feed = source.feed
    pairs = [(it.state, known[it.row_id]) for it in found if it.state and it.row_id in known]
    events = Event.objects.filter(feed=feed.name, position__in=[last.place for _, last in pairs])
    payloads = dict(events.values_list("position", "payload"))
    for state, last in pairs:
        if text := last.event_copy or payloads.get(last.place):
            fresh = to_exact_json(feed.view.payload("", UNIX_EPOCH, state)).decode()
            old, new = (exact_json.loads(it).get("data") for it in (text, fresh))
            if isinstance(old, dict) and isinstance(new, dict):
                yield from (key[:100] for key in differing_keys(old, new))
