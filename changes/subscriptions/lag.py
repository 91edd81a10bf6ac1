"""What a subscription has yet to deliver: events, an order to resync, or both."""

from datetime import datetime
from functools import cached_property
from typing import Any

from django.db.models import QuerySet

from changes.feeds import registry
from changes.log import cursors, reading
from changes.log.reading import Page
from changes.log.status import MOST_COUNTED, count, served, unread
from changes.models import Description, Event, SnapshotEntry
from changes.subscriptions.models import BaseSubscription
from changes.subscriptions.reader import Resync, snapshot_at
from changes.utils import sql
from changes.utils.times import SECOND, microseconds_of


class Lag:
    """A subscription's lag, with each part computed on first use. Only `events` may be costly."""

    def __init__(self, row: BaseSubscription) -> None:
        self.row, self.feed = row, registry.get(row.feed)
        self.order = Resync.loads(row.pending_resync) if row.pending_resync else None
        self.cursor = cursors.decode(row.cursor)[0] if self.feed and row.cursor else None

    @cached_property
    def resync_because(self) -> str:
        """The reason for the order to resync that comes next. Empty if none does."""
        if self.feed and self._page and self._page.expiry:
            return str(self.feed.view(feed=self.feed).explain(self._page.expiry))
        return self.order.message if self.order else ""

    @cached_property
    def is_in_snapshot(self) -> bool:
        """Whether records of the snapshot come before the subscription's next event."""
        if self._page and self._page.expiry:
            return self.row.resyncs_with_snapshot
        return bool(self.cursor and self.cursor.place is not None)

    @cached_property
    def events(self) -> int:
        """How many events are still to be delivered, up to `MOST_COUNTED`."""
        if not self._page:
            return 0
        records = count(self._records(self._page)) if self.is_in_snapshot else 0
        if self._page.expiry or self._oldest is None:
            return records
        return min(records + count(self._unread(self._page)), MOST_COUNTED)

    @cached_property
    def seconds(self) -> float:
        """The age of the oldest event, snapshot or order to resync that is not delivered."""
        oldest: int | None
        if self.order:
            oldest = microseconds_of(datetime.fromisoformat(self.order.timestamp))
        elif self.cursor and self.cursor.place is not None:
            oldest = self.row.started_at
        else:
            # Report the age for an expired cursor too, so that an alert lasts while it is behind.
            oldest = self._oldest
        return 0 if oldest is None else round(max(0, sql.clock() - oldest) / SECOND, 3)

    @cached_property
    def _page(self) -> Page | None:
        """A page with the first event after the cursor, or after the snapshot being read."""
        if not (self.feed and self.cursor):
            return None
        key = self.row.scope_key.hex if self.row.scope_key else None
        return reading.peek(self.feed, self.cursor._replace(place=None), key, limit=1)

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
        cursor = snapshot_at(page.end) if page.expiry else self.cursor
        left = {"place__gt": cursor.place, "place__lte": cursor.position}
        records = Description.objects.filter(feed=self.row.feed, **left)
        if self.row.scope_key:
            entries = SnapshotEntry.objects.filter(key=self.row.scope_key, **left)
            records = records.filter(place__in=entries.values("place")[:MOST_COUNTED])
        return records.filter(audience__in=served(page.serves_test_events))
