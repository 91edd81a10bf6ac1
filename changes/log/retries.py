"""Retries held records, and tells readers of those that have been held too long.

A retry describes its writes without the head's lock, so a slow function holds up nobody.
"""

import logging
import time
from collections.abc import Collection, Sequence
from operator import attrgetter

from django.db import OperationalError, transaction
from django.db.models import Max, OuterRef, Q, QuerySet, Subquery

from changes.capture import outbox
from changes.capture.outbox import Write
from changes.feeds import Feed
from changes.log import heads, numbering
from changes.log.heads import LockedHead
from changes.models import Head, HeldRecord, OutboxRow
from changes.pipeline import batches, deploys, holds, timeouts
from changes.pipeline.batches import Draft
from changes.pipeline.holds import Holds
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.statements import Statements
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# What one retry takes on: records, writes of each, and seconds.
RECORDS, WRITES, SECONDS = 200, 100, 2.0
# Other processes leave the records of a retry alone for so long.
CLAIM = 30 * SECOND
# Retries may fall due faster than they end, so whoever runs them stops after this long.
PASS_SECONDS = 30.0
BETWEEN_EPOCHS = 600 * SECOND


def retry_some(feed: Feed, *, with_slow: bool) -> bool:
    """Retry a batch of the records that are due, and one slow one. False if none was due."""
    return _retry(feed, slow=False) | (with_slow and _retry(feed, slow=True))


def try_quick_ones(feed: Feed) -> None:
    """For a command, which should neither take long over it nor fail because the head is busy."""
    deadline = time.monotonic() + PASS_SECONDS
    try:
        while retry_some(feed, with_slow=False) and time.monotonic() < deadline:
            pass
    except OperationalError as error:
        if not sql.lost_race(error):
            raise


@transaction.atomic
def make_due(records: QuerySet[HeldRecord]) -> int:
    """Returns how many there are. Whoever next reads their feed's head retries them."""
    locked = epochs.lock_heads()
    if count := records.update(retry_at=sql.clock()):
        for head in locked:
            holds.schedule(head.feed)
    return count


def _retry(feed: Feed, *, slow: bool) -> bool:
    """Retry some of the records that are due, or one slow one. False if there were none."""
    with sql.short_transaction(numbering.TIMEOUT):
        if not ((head := _lock_head(feed)) and (records := _claim(feed, head, slow))):
            return False
    writes, draft = _describe(feed, head, records, slow)
    with sql.short_transaction(numbering.TIMEOUT):
        if not (head := _lock_head(feed)):
            return False
        # A later write may have been numbered meanwhile, or another process may have retried.
        still_held = OutboxRow.objects.filter(id__in=[write.id for write in writes], ticket__lt=0)
        if still_held.count() < len(writes) or draft.is_outdated():
            _set_retry(feed, [record.pk for record in records], head.clock)
            return True
        result = batches.sum_up(draft)
        heads.advance(feed, head, writes, result, Statements())
        if not feed.snapshot and _may_give_up(feed, head) and (overdue := draft.holds.overdue()):
            _start_epoch(feed, head, overdue[0])
    if any(part.requests for part in result.sources):
        numbering.try_number(feed)
    return True


def _lock_head(feed: Feed) -> LockedHead | None:
    head = heads.lock(feed)
    return head if head and deploys.is_in_charge(feed, head.code) else None


def _claim(feed: Feed, head: LockedHead, slow: bool) -> list[HeldRecord]:
    # A time too far ahead says nothing: the clock has been set back.
    is_due = Q(retry_at__lte=head.clock) | Q(retry_at__gt=head.clock + 2 * holds.LONGEST_DELAY)
    is_quick = Q(timeouts=0)
    # A snapshot's readers must be told in time. Elsewhere a write is lost, so it gets its long try.
    if feed.snapshot and _may_give_up(feed, head):
        is_quick |= _overdue(head)
    due = HeldRecord.objects.filter(is_due, ~is_quick if slow else is_quick, feed=feed.name)
    records = list(due.order_by("retry_at")[: 1 if slow else RECORDS])
    _set_retry(feed, [record.pk for record in records], head.clock + CLAIM)
    return records


def _set_retry(feed: Feed, ids: Collection[int], at: int) -> None:
    HeldRecord.objects.filter(pk__in=ids).update(retry_at=at)
    holds.schedule(feed.name)


def _describe(
    feed: Feed, head: LockedHead, records: Sequence[HeldRecord], slow: bool
) -> tuple[list[Write], Draft]:
    held = Holds(feed, records, head.clock, is_retry=True, may_give_up=_may_give_up(feed, head))
    limit = timeouts.LONG_SECONDS if slow else timeouts.SECONDS
    with sql.short_snapshot(numbering.LOCK_SECONDS, limit + sql.IDLE_SECONDS):
        writes = list(deploys.without_earlier_descriptions(feed, _writes_of(feed, records)))
        # It may have been held because its record had no description yet, and so no known scopes.
        # Unless a repair of the snapshot will mend that, it must go on failing.
        loaded = batches.load_all(feed, writes, {}, knows_all=head.knows_all and feed.snapshot)
        return writes, batches.describe(
            *(loaded, len(writes), held),
            seconds=SECONDS,
            seconds_each=limit,
            is_filling=head.is_filling,
        )


def _writes_of(feed: Feed, records: Sequence[HeldRecord]) -> list[Write]:
    """In the order in which they were written, and no more than a batch would read."""
    writes, size = list[Write](), 0
    for record in records:
        # On a snapshot feed the newest will do, and each of a slow record's would take long.
        only_newest = feed.snapshot and bool(record.timeouts)
        found = outbox.held(feed.name, record.pk, 1 if only_newest else WRITES, only_newest)
        writes += found
        size += sum(write.size for write in found)
        if size > outbox.BATCH_BYTES or len(writes) >= numbering.BATCH:
            break
    return sorted(writes, key=attrgetter("id"))


def _may_give_up(feed: Feed, head: LockedHead) -> bool:
    """Not while a migration may yet make the record describable."""
    is_too_soon = head.dropped_at and abs(head.clock - head.dropped_at) < BETWEEN_EPOCHS
    return not head.is_migrating and (feed.snapshot or not is_too_soon)


def _overdue(head: LockedHead) -> Q:
    return Q(given_up_through=None, since__lte=head.clock - holds.GIVE_UP_AFTER)


def _start_epoch(feed: Feed, head: LockedHead, record: HeldRecord) -> None:
    """One epoch stands for all overdue records. Their writes are dropped if they fail again."""
    writes = OutboxRow.objects.filter(feed=feed.name, ticket=-OuterRef("pk"))
    last = Subquery(writes.values("ticket").annotate(last=Max("id")).values("last"))
    overdue = HeldRecord.objects.filter(_overdue(head), feed=feed.name)
    count = overdue.update(given_up_through=last, retry_at=head.clock)
    holds.schedule(feed.name)
    Head.objects.filter(feed=feed.name).update(dropped_at=head.clock)
    reason = f"{holds.name_some([record], count)} could not be described: {record.error}"
    logger.error("The feed %s starts a new epoch. %s", feed.name, reason)
    epochs.rotate(by=epochs.SERVER, reason=reason, feed=feed.name)
