"""Starting a new epoch tells the readers of one feed, or of all, to resync."""

import logging
from collections.abc import Mapping
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from changes.backends import backend
from changes.errors import no_such_feed
from changes.models import Epoch, Head
from changes.recovery import lineage, positions
from changes.utils import sql
from changes.utils.text import one_line

logger = logging.getLogger(__name__)

SERVER = "server"


def current(feed: str = "") -> Epoch:
    """The feed's current epoch or, without a feed, the newest that was started for all feeds."""
    return Epoch.objects.filter(feed__in=["", feed]).latest()


def lock_heads(feed: str = "") -> list[Head]:
    """Lock one feed's head, or all, so that workers do not each start an epoch for one reason."""
    backend.transactions.limit_idleness()
    heads = Head.objects.filter(feed=feed) if feed else Head.objects.all()
    return list(heads.select_for_update(no_key=True).order_by("feed"))


@transaction.atomic
def rotate(
    *,
    by: str,
    reason: str,
    feed: str = "",
    newer_than: datetime | None = None,
    test_events: bool | None = None,
) -> Epoch:
    """Start an epoch, dated after `newer_than` (a lost epoch's start) whatever the clock says."""
    reason = one_line(reason, "reason")
    if not lock_heads(feed) and feed:
        raise no_such_feed(feed, Head.objects.order_by("feed").values_list("feed", flat=True))
    last = Epoch.objects.latest()
    earliest = max(last.started_at, newer_than or last.started_at)
    epoch = Epoch.objects.create(
        started_at=max(timezone.now(), earliest + timedelta(milliseconds=1)),
        started_by=by,
        reason=reason,
        feed=feed,
        lineage=lineage.present(),
        serves_test_events=last.serves_test_events if test_events is None else test_events,
    )
    line = (epoch, feed or "every feed", by, reason)
    transaction.on_commit(lambda: logger.warning("Epoch %s of %s started by %r: %r", *line))
    return epoch


@transaction.atomic
def reserve(seen: Mapping[str, int]) -> None:
    """Keep each feed's new positions clear of those that a lost history is known to have used."""
    clock = sql.clock()
    for head in lock_heads():
        clear = positions.clear_of(max(seen.get(head.feed, 0), head.position), clock)
        if clear > max(head.position, head.reserved):
            head.reserved = clear
            head.save(update_fields=["reserved"])


@transaction.atomic
def serve_test_events(wanted: bool) -> None:
    """Turn test events on or off. A change starts an epoch, since cursors passed hidden events."""
    lock_heads()
    if Epoch.objects.latest().serves_test_events != wanted:
        reason = f"Test events are {'now' if wanted else 'no longer'} served."
        rotate(by=SERVER, reason=reason, test_events=wanted)
