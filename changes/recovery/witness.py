"""Notices a restore. Each host keeps the newest events that it has seen in a file.

A database that no longer holds them has gone back in time.
"""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import orjson
from django.db import transaction
from django.db.models import OuterRef, Subquery
from filelock import FileLock

from changes.conf import conf
from changes.models import Epoch, Event, Head
from changes.recovery import epochs
from changes.utils.files import replacing


@dataclass
class Sighting:
    epoch: str
    started_at: str
    # For each feed, the position of its head and the id of the event there.
    positions: dict[str, int]
    event_ids: dict[str, str | None]


def check() -> None:
    """Start a new epoch if the database lacks what was last seen in it, then look again."""
    if not (folder := conf.STATE_DIR):
        return
    Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    # Unlocked, a slow worker could replace a sighting with an older one.
    with FileLock(Path(folder, "lock"), mode=0o600):
        # Look first: a restore that lands after the check must not be saved as the truth.
        origin, seen = Epoch.objects.earliest().token, _look()
        # Filed under the first epoch, so that another database is not taken for a restored one.
        path = Path(folder, f"{origin}.json")
        saved = _load(path)
        if saved == seen:
            return
        if saved and not _still_holds(saved):
            _recover(saved)
            seen = _look()
        with replacing(path) as draft:
            draft.write_bytes(orjson.dumps(seen))


def _look() -> Sighting:
    epoch = Epoch.objects.latest()
    at_head = Event.objects.filter(feed=OuterRef("feed"), position=OuterRef("position"))
    heads = Head.objects.values_list("feed", "position", Subquery(at_head.values("uid")))
    return Sighting(
        epoch.token,
        epoch.started_at.isoformat(),
        {feed: position for feed, position, _ in heads},
        {feed: uid for feed, _, uid in heads},
    )


def _still_holds(saved: Sighting) -> bool:
    # The event is sought before the floor, so pruning in between cannot look like a loss.
    return Epoch.objects.filter(token=saved.epoch).exists() and all(
        position == 0
        or Event.objects.filter(feed=feed, position=position, uid=saved.event_ids[feed]).exists()
        or Head.objects.filter(feed=feed, pruned__gte=position).exists()
        for feed, position in saved.positions.items()
    )


@transaction.atomic
def _recover(saved: Sighting) -> None:
    epochs.reserve(saved.positions)
    started_at = datetime.fromisoformat(saved.started_at)
    # Given a newer epoch of every feed, another host or the restore itself has told the readers.
    if epochs.current().started_at <= started_at:
        reason = "The database lacks events or an epoch that it held before: it was restored."
        epochs.rotate(
            by=epochs.SERVER,
            reason=reason,
            newer_than=started_at,
            test_events=conf.SERVE_TEST_EVENTS,
        )


def _load(path: Path) -> Sighting | None:
    try:
        return Sighting(**orjson.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        reason = f"{path.name} in the state folder is damaged, so a restore cannot be ruled out."
        epochs.rotate(by=epochs.SERVER, reason=reason)
        path.unlink()
        return None
