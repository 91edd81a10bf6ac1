"""Notices a restore. Each host saves the newest events and take-backs it has seen in its state.

A database that no longer holds them has gone back in time. So may one whose lineage has changed,
unless the state shows that it has lost nothing.
"""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django.db import transaction

from changes.backends import backend
from changes.conf import conf
from changes.errors import being_restored
from changes.models import Epoch, new_token
from changes.recovery import epochs, identity, journal, lineage, state, state_uses, takebacks
from changes.recovery.journal import Entry
from changes.recovery.sightings import Sighting
from changes.recovery.state import Store, Unreachable
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)

# How long a store counts as up to date after `keep_up_to_date`.
UP_TO_DATE_SECONDS = 2.0
RESTORED = "The database lacks events, an epoch or take-backs that it held before: it was restored."
DAMAGED = "The saved state is damaged, so a restore cannot be ruled out."
MOVED = (
    "The database was loaded from a dump, copied or failed over, and no saved state shows that it"
    " has lost nothing."
)


class Pass(NamedTuple):
    """A check that found no loss, with the time and the `last_load` from when it began."""

    # By the monotonic clock.
    at: float
    last_load: int | None


class Memory(NamedTuple):
    """This process's last sighting. It shows a restore while the store is down or empty."""

    store: Store | None
    origin: str
    sighting: Sighting | None
    is_saved: bool
    # Another process saved its sighting first, and that may be older than this one.
    is_outrun: bool = False


@dataclass
class Saved:
    """What the store has about a database. Nothing, if there is no store or it is down."""

    origin: str
    is_known: bool = False
    text: bytes | None = None
    sighting: Sighting | None = None
    journal_tail: list[Entry] = field(default_factory=list)


passed = Pass(0.0, None)
_memory = Memory(None, "", None, False)
_own_token = new_token()
_noting, _remembering = threading.Lock(), threading.Lock()


def check(*, remember: bool = True) -> None:
    """Start a new epoch if the database may lack what was seen in it. Then save a `Sighting`."""
    global passed
    this = Pass(time.monotonic(), backend.load_state.last_load())
    if backend.load_state.is_under_way():
        raise being_restored()
    store, origin, memory = state.store(), journal.origin(), _memory
    saved = _load(store, origin)
    earlier = [saved.sighting, memory.sighting if memory[:2] == (store, origin) else None]
    # Look first: a restore that lands after the check must not be saved as the truth.
    seen = Sighting.take()
    distinct = earlier[:1] if earlier[0] == earlier[1] else earlier
    lost = [it for it in distinct if it and not it.still_holds(seen)]
    if lost or takebacks.missing(saved.journal_tail):
        _recover(origin, lost or [it for it in earlier[:1] if it])
        seen = Sighting.take()
    elif (last := saved.sighting) and last.epoch == seen.epoch:
        # Keep these only within one epoch: after a restore, ids may be used again.
        seen.copied, seen.gaps, seen.journal_bytes = last.copied, last.gaps, last.journal_bytes
    seen.token = (saved.sighting and saved.sighting.token) or new_token()
    if lineage.has_changed():
        _settle_lineage(is_vouched_for=_vouches(store, saved))
    passed = max(passed, this, key=lambda one: one.at)
    if remember and store:
        _remember(store, saved, seen, memory)


def has_noted(feed: str, position: int) -> bool:
    """Whether a check would notice the loss of this event. True if this process keeps no state."""
    memory = _memory
    # A test's rollback would look like a restore.
    if not memory.sighting or memory.store is not state.store() or identity.is_test_run():
        return True
    return not memory.is_outrun and memory.sighting.positions.get(feed, 0) >= position


def note(feed: str, position: int) -> None:
    """Check now, unless another thread's check has noted the event at that position."""
    with _noting:
        if not has_noted(feed, position):
            check()
    record_use()


def record_use() -> None:
    """Tell other hosts where this one notes deliveries: in its store, or else only in memory."""
    if (memory := _memory).sighting and not memory.is_outrun:
        state_uses.record(memory.sighting.token if memory.is_saved else _own_token)


def keep_up_to_date(seconds: float | None = UP_TO_DATE_SECONDS) -> None:
    """Tell the store that it has this process's last sighting, if so. It needs no database.

    At shutdown, pass None.
    """
    global _memory
    if _memory.store and _memory.is_saved:
        try:
            _memory.store.mark_up_to_date(seconds)
        except Unreachable:
            with _remembering:
                _memory = _memory._replace(is_saved=False)


def why_takebacks_may_be_lost() -> str:
    """A warning for operators. Empty if the state keeps take-backs."""
    if not (store := state.store()):
        return (
            "Take-backs, such as a forgotten record or a pause, will not outlive a restore, since"
            " neither CHANGES_STATE_DIR nor CHANGES_STATE_URL is set."
        )
    try:
        if store.read(f"{journal.origin()}.json"):
            return ""
    except OSError:
        return f"New take-backs will not outlive a restore until {store} can be reached."
    return (
        f"No upkeep has used {store} yet. Unless that outlasts this host, take-backs such as a"
        " forgotten record will not outlive a restore."
    )


def _load(store: Store | None, origin: str) -> Saved:
    if not store:
        return Saved(origin)
    try:
        if (text := store.read(name := f"{origin}.json")) is None:
            sighting = None
        else:
            try:
                sighting = Sighting.loads(text)
            except (ValueError, TypeError):
                # No database holds this one, so one worker starts an epoch and the others see it.
                lost = Sighting("", epochs.current().started_at.isoformat(), {}, {})
                if not store.swap(name, text, lost.dumps()) and store.read(name) == text:
                    raise being_restored() from None
                return _load(store, origin)
        return Saved(origin, True, text, sighting, list(journal.read(origin, only_tail=True)))
    except Unreachable as error:
        _warn(store, error)
        return Saved(origin)


@transaction.atomic
def _recover(origin: str, sightings: list[Sighting]) -> None:
    for sighting in sightings:
        epochs.reserve(sighting.positions)
    epochs.lock_heads()
    lost = []
    # If the store is down, a later check finds these in the journal.
    with suppress(Unreachable):
        lost = takebacks.missing(journal.read(origin))
    started_at = max((datetime.fromisoformat(it.started_at) for it in sightings), default=None)
    # A newer epoch of every feed means that another host, or the restore, has told readers.
    if epochs.current().started_at <= started_at if started_at else lost:
        epochs.rotate(
            by=epochs.SERVER,
            reason=RESTORED if all(it.epoch for it in sightings) else DAMAGED,
            newer_than=started_at,
            test_events=conf.SERVE_TEST_EVENTS,
        )
    takebacks.carry_over(lost)


def _vouches(store: Store | None, saved: Saved) -> bool:
    """Call it once the saved sighting has been found to hold."""
    with suppress(Unreachable):
        if store and saved.sighting and store.is_up_to_date():
            return not state_uses.has_others(saved.sighting.token)
    return False


@transaction.atomic
def _settle_lineage(*, is_vouched_for: bool) -> None:
    epochs.lock_heads()
    # Another process may have settled it meanwhile.
    if not lineage.has_changed():
        return
    if is_vouched_for:
        Epoch.objects.filter(pk=epochs.current().pk).update(lineage=lineage.present())
    else:
        epochs.reserve({})
        epochs.rotate(by=epochs.SERVER, reason=MOVED, test_events=conf.SERVE_TEST_EVENTS)


def _remember(store: Store, saved: Saved, seen: Sighting, compared: Memory) -> None:
    global _memory
    is_saved, is_outrun = saved.is_known, False
    # A full disk, or a store that is down, must not stop what needs only the database.
    try:
        if saved.is_known:
            is_outrun = not _save(store, saved, seen)
    except OSError as error:
        is_saved = False
        _warn(store, error)
    with _remembering:
        # Another thread's sighting may be newer, and this check has not been compared with it.
        if _memory.sighting is compared.sighting:
            _memory = Memory(store, saved.origin, seen, is_saved, is_outrun)


def _save(store: Store, saved: Saved, seen: Sighting) -> bool:
    name = journal.name_of(saved.origin)
    if seen.journal_bytes and store.size(name) < seen.journal_bytes:
        seen.copied, seen.gaps, seen.journal_bytes = 0, {}, 0
    if new := seen.new_takebacks():
        if lacking := journal.lacking(saved.origin, new):
            journal.append(saved.origin, lacking)
        seen.journal_bytes = store.size(name)
    # A swap fails if another worker has saved a sighting since this one's was loaded.
    return seen == saved.sighting or store.swap(f"{saved.origin}.json", saved.text, seen.dumps())


@once_a_minute
def _warn(store: Store, error: OSError) -> None:
    logger.error("Cannot use %s, so a restore may go unnoticed for now: %s", store, error)
