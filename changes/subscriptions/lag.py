"""What a subscription has yet to deliver: events, the backlog and any order to resync."""

from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

from django.db.models import QuerySet

from changes.feeds import Feed, registry
from changes.log import backlog, cursors, liveness, reading
from changes.log.reading import Expiry, Page
from changes.log.status import MOST_COUNTED, backlog_of, count, served, unread
from changes.models import Description, Event, SnapshotEntry
from changes.recovery import epochs
from changes.subscriptions.declarations import HANDLER, MIRROR
from changes.subscriptions.leases import LEASE
from changes.subscriptions.models import UNMIGRATED, BaseSubscription
from changes.subscriptions.reader import Resync, snapshot_at
from changes.utils import sql
from changes.utils.times import SECOND, microseconds_of


class Backlog:
    """A feed's writes that are not yet numbered. Their scopes are unknown, so all of them count."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    @cached_property
    def writes(self) -> int:
        return backlog_of(self.feed)

    @cached_property
    def committed_at(self) -> int | None:
        found = backlog.next_commit(self.feed)
        return found[1] if found else None


class Shared:
    """What several lags have in common, each part read once."""

    @cached_property
    def backlogs(self) -> dict[str, Backlog]:
        return {name: Backlog(feed) for name, feed in registry.items()}

    @cached_property
    def now(self) -> int:
        return sql.clock()

    @cached_property
    def has_upkeep(self) -> bool:
        return liveness.is_running()


class Lag:
    """A subscription's lag, with each part computed on first use. Only `events` may be costly."""

    def __init__(
        self, row: BaseSubscription, shared: Shared | None = None, most: int = MOST_COUNTED
    ) -> None:
        # Counts stop here.
        self.most = most
        self.row, self.feed = row, registry.get(row.feed)
        self.shared = shared or Shared()
        self.backlog = self.shared.backlogs.get(row.feed)
        self.order = Resync.loads(row.pending_resync) if row.pending_resync else None
        self.cursor = cursors.decode(row.cursor)[0] if self.feed and row.cursor else None

    @cached_property
    def resync_because(self) -> str:
        """The reason for the order to resync that is coming. Empty if none is."""
        if self.feed and self._expiry:
            return str(self.feed.view(feed=self.feed).explain(self._expiry))
        return self.order.message if self.order else ""

    @cached_property
    def is_resync_next(self) -> bool:
        """False if events from before a new epoch come first."""
        if not (self._expiry and self._page and not self._page.expiry and self.cursor):
            return bool(self.resync_because)
        return self.cursor.place is not None or (self._oldest_commit() or 0) >= self._epoch_began

    @property
    def is_behind(self) -> bool:
        return bool(self.resync_because or self.is_in_snapshot or self._waiting_since is not None)

    @cached_property
    def unattended_seconds(self) -> float:
        """How long it has had work, and no worker has had it. Pauses and back-off do not count."""
        if self.row.paused or self.row.obstacle not in ("", UNMIGRATED) or not self.seconds:
            return 0
        return max(0, min(self.seconds, round(self._idle / SECOND, 3)))

    @cached_property
    def is_unattended(self) -> bool:
        """Whether nothing is running its work. A runner would take it within a lease's time."""
        if not self.unattended_seconds or self._idle <= LEASE:
            return False
        return self.seconds * SECOND > LEASE or not self.shared.has_upkeep

    @cached_property
    def _idle(self) -> int:
        return self.shared.now - max(self.row.held_at, self.row.retry_at)

    @property
    def next_position(self) -> int | None:
        """That of the event that is to be delivered next, if it is known."""
        return None if self.is_resync_next or self.is_in_snapshot else self._oldest

    @cached_property
    def is_in_snapshot(self) -> bool:
        """Whether records of the snapshot are to be delivered."""
        if self._expiry:
            return self.row.resyncs_with_snapshot
        return bool(self.cursor and self.cursor.place is not None)

    @cached_property
    def events(self) -> int:
        """How many events are still to be delivered, up to `most`."""
        if not self._page:
            return 0
        total = count(self._records(self._page)[: self.most]) if self.is_in_snapshot else 0
        return min(total + self._later_events(self._page), self.most)

    @cached_property
    def events_before_a_new_epoch(self) -> int:
        """How many it would still get, ahead of the order to resync, if an epoch began now."""
        if self.row.kind == MIRROR or not (self._page and self.cursor) or self._page.expiry:
            return 0
        return min(self._later_events(self._page), self.most) if self.cursor.place is None else 0

    def _later_events(self, page: Page) -> int:
        total = self.backlog.writes if page.backlog and self.backlog else 0
        if (not page.expiry or self.row.kind == HANDLER) and self._oldest is not None:
            total += count(self._unread(page)[: self.most])
        return total

    @cached_property
    def seconds(self) -> float:
        """The age of the oldest commit, snapshot or order to resync that is not delivered."""
        oldest = self._waiting_since
        return 0 if oldest is None else round(max(0, self.shared.now - oldest) / SECOND, 3)

    @cached_property
    def _waiting_since(self) -> int | None:
        if self.order:
            return microseconds_of(datetime.fromisoformat(self.order.timestamp))
        if self.cursor and self.cursor.place is not None:
            return self.row.started_at
        # Report the age for an expired cursor too, so that an alert lasts while it is behind.
        return self._oldest_commit()

    def _oldest_commit(self) -> int | None:
        if self._oldest is not None:
            events = Event.objects.filter(feed=self.row.feed, position=self._oldest)
            return events.values_list("committed_at", flat=True).first() or self._oldest
        if not self._page:
            return None
        waiting = self.backlog.committed_at if self.backlog and self._page.backlog else None
        if self._expiry is Expiry.EPOCH:
            return min(self._epoch_began, waiting or self._epoch_began)
        return waiting

    @cached_property
    def _epoch_began(self) -> int:
        return microseconds_of(epochs.current(self.row.feed).started_at)

    @cached_property
    def _expiry(self) -> Expiry | None:
        return self._page_as_stored.expiry if self._page_as_stored else None

    @cached_property
    def _page(self) -> Page | None:
        """A page with the first event after the cursor, or after the snapshot being read."""
        page = self._page_as_stored
        # Only a mirror leaves out the events from before a new epoch.
        if page and page.expiry is Expiry.EPOCH and self.row.kind != MIRROR:
            return self._peek(epoch=page.epoch)
        return page

    @cached_property
    def _page_as_stored(self) -> Page | None:
        return self._peek()

    def _peek(self, **changes: Any) -> Page | None:
        if not (self.feed and self.cursor):
            return None
        key = self.row.scope_key.hex if self.row.scope_key else None
        return reading.peek(self.feed, self.cursor._replace(place=None, **changes), key, limit=1)

    @cached_property
    def _oldest(self) -> int | None:
        if not (page := self._page):
            return None
        if page.events or not (page.has_more or page.expiry):
            return page.events[0][0] if page.events else None
        return self._unread(page).values_list("position", flat=True).first()

    def _unread(self, page: Page) -> QuerySet[Event]:
        audiences = served(page.serves_test_events)
        return unread(self.row.feed, self.row.scope_key, self.row.position, audiences)

    def _records(self, page: Page) -> QuerySet[Any]:
        """What is left of the snapshot."""
        assert self.cursor
        cursor = snapshot_at(page.end) if self._expiry else self.cursor
        left = {"place__gt": cursor.place, "place__lte": cursor.position}
        records = Description.objects.filter(feed=self.row.feed, **left)
        if self.row.scope_key:
            entries = SnapshotEntry.objects.filter(key=self.row.scope_key, **left)
            records = records.filter(place__in=entries.values("place")[: self.most])
        return records.filter(audience__in=served(page.serves_test_events))


def lags_of(rows: Iterable[BaseSubscription], most: int = MOST_COUNTED) -> list[Lag]:
    shared = Shared()
    return [Lag(row, shared, most) for row in rows]
