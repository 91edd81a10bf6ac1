"""Notices a restore. Each host saves the newest events and take-backs it has seen in files.

A database that no longer holds them has gone back in time.
"""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import orjson
from django.db import transaction
from django.db.models import Q
from filelock import FileLock, Timeout

from changes.backends import backend
from changes.client.files import replacing
from changes.conf import conf
from changes.errors import being_restored
from changes.models import Epoch, Event, Head, TakeBack
from changes.recovery import epochs, journal, takebacks
from changes.recovery.journal import Entry
from changes.utils import sql
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)

# How long to keep looking for a skipped take-back id, whose transaction may have yet to commit.
GAP_SECONDS = 3600
MOST_GAPS = 10_000
RESTORED = "The database lacks events, an epoch or take-backs that it held before: it was restored."


class Pass(NamedTuple):
    """A check that found no loss, with the time and the `last_load` from when it began."""

    # By the monotonic clock.
    at: float
    last_load: int | None


passed = Pass(0.0, None)


@dataclass
class Sighting:
    epoch: str
    started_at: str
    # For each feed, the position of its head and the id of the event there.
    positions: dict[str, int]
    event_ids: dict[str, str | None]
    # The id of the last take-back in the journal, and when each lower id was found missing.
    copied: int = 0
    gaps: dict[str, float] = field(default_factory=dict)


def check(*, remember: bool = True) -> None:
    """Start a new epoch if the database lacks what was last seen in it. Then save a `Sighting`."""
    global passed
    if not conf.STATE_DIR:
        return
    this = Pass(time.monotonic(), backend.load_state.last_load())
    if backend.load_state.is_under_way():
        raise being_restored()
    origin = journal.origin()
    path = Path(conf.STATE_DIR, f"{origin}.json")
    saved = _load(path)
    # Look first: a restore that lands after the check must not be saved as the truth.
    seen = _look()
    tail = list(journal.read(origin, only_tail=True))
    if takebacks.missing(tail) or (saved and not _still_holds(saved, seen)):
        _recover(saved, origin)
        seen = _look()
    elif saved and saved.epoch == seen.epoch:
        # Keep these only within one epoch: after a restore, ids may be used again.
        seen.copied, seen.gaps = saved.copied, saved.gaps
    passed = max(passed, this, key=lambda one: one.at)
    if remember:
        # A full disk must not stop what needs only the database.
        try:
            _remember(path, saved, seen)
        except OSError as error:
            _warn(error)


def _look() -> Sighting:
    epoch = Epoch.objects.latest()
    heads = sql.run(
        "SELECT feed, position, (SELECT uid FROM changes_event"
        " WHERE feed = head.feed AND position = head.position) FROM changes_head AS head"
    )
    return Sighting(
        epoch.token,
        epoch.started_at.isoformat(),
        {feed: position for feed, position, _ in heads},
        {feed: uid for feed, _, uid in heads},
    )


def _still_holds(saved: Sighting, seen: Sighting) -> bool:
    # Look for the event before reading `pruned`, so pruning in between cannot look like a loss.
    return (saved.epoch == seen.epoch or Epoch.objects.filter(token=saved.epoch).exists()) and all(
        position == 0
        or (position, saved.event_ids[feed]) == (seen.positions.get(feed), seen.event_ids.get(feed))
        or Event.objects.filter(feed=feed, position=position, uid=saved.event_ids[feed]).exists()
        or Head.objects.filter(feed=feed, pruned__gte=position).exists()
        for feed, position in saved.positions.items()
    )


@transaction.atomic
def _recover(saved: Sighting | None, origin: str) -> None:
    epochs.reserve(saved.positions if saved else {})
    lost = takebacks.missing(journal.read(origin))
    if saved:
        # A newer epoch of every feed means that another host, or the restore, has told readers.
        started_at = datetime.fromisoformat(saved.started_at)
        needs_epoch = epochs.current().started_at <= started_at
    else:
        started_at, needs_epoch = None, bool(lost)
    if needs_epoch:
        epochs.rotate(
            by=epochs.SERVER,
            reason=RESTORED,
            newer_than=started_at,
            test_events=conf.SERVE_TEST_EVENTS,
        )
    takebacks.carry_over(lost)


def _remember(path: Path, saved: Sighting | None, seen: Sighting) -> None:
    rows = TakeBack.objects.filter(Q(id__gt=seen.copied) | Q(id__in=list(seen.gaps))).order_by("id")
    new = list(map(Entry._make, rows.values_list(*Entry._fields)))
    last, now = max([seen.copied, *(entry.id for entry in new)]), time.time()
    skipped = dict.fromkeys(map(str, range(max(seen.copied, last - MOST_GAPS) + 1, last)), now)
    found = {str(entry.id) for entry in new}
    seen.copied, seen.gaps = (
        last,
        {
            id: since
            for id, since in (seen.gaps | skipped).items()
            if id not in found and abs(now - since) < GAP_SECONDS
        },
    )
    if seen == saved:
        return
    # Give up if another worker holds the lock, since it may be frozen. Compare under the lock, so
    # that a slow worker does not put back an older sighting.
    with suppress(Timeout), _lock(path).acquire(timeout=0.2):
        if _read(path) == saved:
            if new := journal.lacking(path.stem, new):
                journal.append(path.stem, new)
            with replacing(path) as draft:
                draft.write_bytes(orjson.dumps(seen))


def _lock(path: Path) -> FileLock:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(path.with_name("lock"), mode=0o600)


def _read(path: Path) -> Sighting | None:
    try:
        return Sighting(**orjson.loads(path.read_bytes()))
    except FileNotFoundError:
        return None


def _load(path: Path) -> Sighting | None:
    with suppress(ValueError, TypeError):
        return _read(path)
    with _lock(path).acquire(timeout=2):
        # Another worker may have replaced or removed the damaged file meanwhile.
        with suppress(ValueError, TypeError):
            return _read(path)
        reason = f"{path.name} in the state folder is damaged, so a restore cannot be ruled out."
        epochs.rotate(by=epochs.SERVER, reason=reason)
        path.unlink()
    return None


@once_a_minute
def _warn(error: OSError) -> None:
    logger.error("Cannot write to the state folder, so a restore may go unnoticed: %s", error)
