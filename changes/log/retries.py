"""Retries held records. Each `Cause` has its own retries, with its own time limit."""

import time
from collections.abc import Collection

from django.db import OperationalError, transaction
from django.db.models import Q, QuerySet

from changes import claims
from changes.capture import outbox
from changes.capture.outbox import Batch, Write
from changes.errors import Refusal
from changes.feeds import Feed
from changes.log import driver, numbering, outages
from changes.log.appender import OutdatedDraft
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
# Each short try of a slow record leaves a thread behind. With the first number of those running,
# only records that were held within `RECENT` get such tries, and with the second, none does.
MANY_ABANDONED, MOST_ABANDONED, RECENT = 200, 1000, 10 * SECOND
QUICK = (*SHORT_TRIES, Cause.RAISED)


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


def retry_all(feed: Feed) -> None:
    """Returns once every held record that is not slow has been retried, here or elsewhere."""
    make_due(held := HeldRecord.objects.filter(feed=feed.name))
    waiting = held.filter(cause__in=QUICK, retry_at__lte=sql.clock())
    deadline = time.monotonic() + PASS_SECONDS
    while waiting.exists():
        if retry_some(feed, QUICK):
            deadline = time.monotonic() + PASS_SECONDS
        elif time.monotonic() > deadline:
            raise Refusal(f"Held records of {feed.name} are still waiting for a retry. Try again.")
        else:
            time.sleep(numbering.LONGEST_PAUSE_SECONDS)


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
    if cause not in SHORT_TRIES:
        return records.order_by("retry_at")
    if len(timeouts.abandoned) >= MOST_ABANDONED:
        return records.none()
    if len(timeouts.abandoned) >= MANY_ABANDONED:
        records = records.filter(since__gt=now - RECENT)
    # The newest write is the least likely to be one of the slow ones that came before it.
    return records.order_by("-since")


def _retry(feed: Feed, cause: Cause) -> bool:
    if not (records := due(feed, cause)[:RECORDS]).exists():
        return False
    usual = timeouts.LONG_SECONDS if cause == Cause.SLOW else timeouts.SECONDS
    seconds = SHORT_TRIES.get(cause, usual)
    duration = round(seconds * SECOND) + numbering.CLAIM
    with claims.claimed(f"retry {feed.name} {cause.name}", duration, numbering.TIMEOUT) as claim:
        if not claim:
            return False
        crowded = outages.crowded_sources(feed)
        try:
            outcome = driver.run(
                feed, lambda: _read(feed, records), seconds_each=seconds, timeout=numbering.TIMEOUT
            )
        except OutdatedDraft:
            # As when a later write to one of the records has been numbered. They are still due.
            return True
    outages.give_up_overdue(feed, outcome.failed, crowded)
    return True


def _read(feed: Feed, due: QuerySet[HeldRecord]) -> Batch:
    """No more than a part of a batch would take."""
    records, writes, size = list[HeldRecord](), list[Write](), 0
    for record in due:
        found = outbox.held(feed.name, record.pk, WRITES)
        # On a snapshot feed the newest will do. Each of a slow record's would take long, and a good
        # write that was never tried must not lie behind more bad ones than a retry reads.
        is_beyond_reach = record.cause in SHORT_TRIES and len(found) == WRITES
        if feed.snapshot and (record.cause == Cause.SLOW or is_beyond_reach):
            found = outbox.held(feed.name, record.pk, 1, newest_first=True)
        records.append(record)
        writes += found
        size += sum(write.size for write in found)
        if size > outbox.BATCH_BYTES or len(writes) + WRITES > batches.PART:
            break
    if records and records[0].cause not in SHORT_TRIES:
        # In commit order, except that those which an earlier retry did not reach go first.
        second = {record.pk: record.retry_at // SECOND for record in records}
        writes.sort(key=lambda write: (second[write.held_by], write.id))
    return Batch(writes, is_cut=False, retried=records)
