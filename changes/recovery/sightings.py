"""What a host last saw in the database, and whether the database still has it."""

import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import orjson
from django.db.models import Q

from changes.models import Epoch, Event, Head, TakeBack
from changes.recovery.journal import Entry
from changes.utils import sql

# How long to keep looking for a skipped take-back id, whose transaction may have yet to commit.
GAP_SECONDS = 3600
MOST_GAPS = 10_000
# These run several times a second, and the ORM would take three times as long.
LATEST_EPOCH = "SELECT token FROM changes_epoch ORDER BY id DESC LIMIT 1"
HAS_TAKEBACKS = "SELECT 1 FROM changes_takeback WHERE id > %s LIMIT 1"
HEADS = """SELECT feed, position, (SELECT uid FROM changes_event
    WHERE feed = head.feed AND position = head.position) FROM changes_head AS head"""


@dataclass
class Sighting:
    # Empty in one that stands for a damaged one.
    epoch: str
    started_at: str
    # For each feed, the position of its head and the id of the event there.
    positions: dict[str, int]
    event_ids: dict[str, str | None]
    # The id of the last take-back in the journal, and when each lower id was found missing.
    copied: int = 0
    gaps: dict[str, float] = field(default_factory=dict)
    # A journal that is shorter than this has lost entries.
    journal_bytes: int = 0
    # Names the store. Each sighting takes it over from the one that it replaces.
    token: str = ""

    @classmethod
    def take(cls) -> Self:
        [(epoch,)], heads = sql.run(LATEST_EPOCH), sql.run(HEADS)
        return cls(
            epoch,
            _start_of(epoch),
            {feed: position for feed, position, _ in heads},
            {feed: uid for feed, _, uid in heads},
        )

    @classmethod
    def loads(cls, text: bytes) -> Self:
        """Raises ValueError or TypeError if the text is damaged."""
        return cls(**orjson.loads(text))

    def dumps(self) -> bytes:
        return orjson.dumps(self)

    def still_holds(self, now: "Sighting") -> bool:
        if self.epoch != now.epoch and not Epoch.objects.filter(token=self.epoch).exists():
            return False
        # Look for the event before reading `pruned`, so pruning in between cannot look like a loss.
        return all(
            position == 0
            or (position, self.event_ids[feed])
            == (now.positions.get(feed), now.event_ids.get(feed))
            or Event.objects.filter(feed=feed, position=position, uid=self.event_ids[feed]).exists()
            or Head.objects.filter(feed=feed, pruned__gte=position).exists()
            for feed, position in self.positions.items()
        )

    def new_takebacks(self) -> list[Entry]:
        """Those that have been committed since `copied` and `gaps`, which it moves on."""
        if not (self.gaps or sql.run(HAS_TAKEBACKS, [self.copied])):
            return []
        rows = TakeBack.objects.filter(Q(id__gt=self.copied) | Q(id__in=list(self.gaps)))
        new = list(map(Entry._make, rows.order_by("id").values_list(*Entry._fields)))
        last, now = max([self.copied, *(entry.id for entry in new)]), time.time()
        skipped = dict.fromkeys(map(str, range(max(self.copied, last - MOST_GAPS) + 1, last)), now)
        found = {str(entry.id) for entry in new}
        self.copied = last
        self.gaps = {
            id: since
            for id, since in (self.gaps | skipped).items()
            if id not in found and abs(now - since) < GAP_SECONDS
        }
        return new


@lru_cache(maxsize=1)
def _start_of(epoch: str) -> str:
    return Epoch.objects.get(token=epoch).started_at.isoformat()
