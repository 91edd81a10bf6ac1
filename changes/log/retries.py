"""Retries held records. Each `Cause` has its own retries, with its own time limit."""

import time
from collections.abc import Collection
from operator import attrgetter

from django.db import OperationalError, transaction
from django.db.models import Q, QuerySet

from changes import claims
from changes.capture import outbox
from changes.capture.outbox import Batch, Write
from changes.feeds import Feed
from changes.log import driver, numbering, outages
from changes.models import Cause, HeldRecord
from changes.pipeline import batches, holds, timeouts
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.times import SECOND

# What one retry takes on: records, and writes of each.
RECORDS, WRITES = 200, 100
# Retries may fall due faster than they end, so whoever runs them stops after this long.
PASS_SECONDS = 30.0
# For the first and the second try of a record that was held without one. They are short, so that
# a healthy record is soon found among many slow ones.
SHORT_TRIES = {Cause.NOT_TRIED: 0.04, Cause.NOT_QUICK: 0.3}
# Each short try of a slow record leaves a thread behind. With so many, such tries pause.
MOST_ABANDONED = 200
QUICK, SLOW = (*SHORT_TRIES, Cause.RAISED), (Cause.SLOW,)


def retry_some(feed: Feed, causes: Collection[Cause]) -> bool:
    """Retry a batch of the records that are due, for each cause. False if it found none."""
    return any([_retry(feed, cause) for cause in causes])  # noqa: C419


def try_quick_ones(feed: Feed) -> None:
    """For a command, which should neither take long over it nor fail because the head is busy."""
    deadline = time.monotonic() + PASS_SECONDS
    try:
        while retry_some(feed, QUICK) and time.monotonic() < deadline:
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


def due(feed: Feed, cause: Cause) -> QuerySet[HeldRecord]:
    now = sql.clock()
    # A time too far ahead shows that the clock was set back.
    is_due = Q(retry_at__lte=now) | Q(retry_at__gt=now + 2 * HeldRecord.LONGEST_DELAY)
    records = HeldRecord.objects.filter(is_due, feed=feed.name, cause=cause)
    # The newest write is the least likely to be one of the slow ones that came before it.
    return records.order_by("-since" if cause in SHORT_TRIES else "retry_at")


def _retry(feed: Feed, cause: Cause) -> bool:
    if cause in SHORT_TRIES and len(timeouts.abandoned) >= MOST_ABANDONED:
        return False
    if not (records := due(feed, cause)[:RECORDS]).exists():
        return False
    usual = timeouts.LONG_SECONDS if cause == Cause.SLOW else timeouts.SECONDS
    seconds = SHORT_TRIES.get(cause, usual)
    duration = round(seconds * SECOND) + numbering.CLAIM
    with claims.claimed(f"retry {feed.name} {cause.name}", duration, numbering.TIMEOUT) as claim:
        if not claim:
            return False
        try:
            outcome = driver.run(
                feed, lambda: _read(feed, records), seconds_each=seconds, timeout=numbering.TIMEOUT
            )
        except sql.LostRace:
            # A later write to one of the records was numbered meanwhile. They are still due.
            return True
    if outages.give_up_overdue(feed, outcome.failed) or outcome.has_more:
        numbering.try_number(feed)
    return True


def _read(feed: Feed, due: QuerySet[HeldRecord]) -> Batch:
    """No more than a part of a batch would take."""
    records, writes, size = list[HeldRecord](), list[Write](), 0
    for record in due:
        # On a snapshot feed the newest will do, and each of a slow record's would take long.
        only_newest = feed.snapshot and record.cause == Cause.SLOW
        found = outbox.held(feed.name, record.pk, 1 if only_newest else WRITES, only_newest)
        records.append(record)
        writes += found
        size += sum(write.size for write in found)
        if size > outbox.BATCH_BYTES or len(writes) + WRITES > batches.PART:
            break
    if records and records[0].cause not in SHORT_TRIES:
        writes.sort(key=attrgetter("id"))
    return Batch(writes, is_cut=False, retried=records)
