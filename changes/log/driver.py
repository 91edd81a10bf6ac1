"""The one way from outbox rows to events, for the queue and for retries alike.

load, describe, decide    with no lock, from one snapshot. The project's code runs only here
lock, validate, append    the engine's code alone. It fails if what was read has changed
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import orjson
from django.db import connection
from django.dispatch import Signal

from changes.backends import backend
from changes.capture import noticed
from changes.capture.outbox import Batch
from changes.feeds import Feed
from changes.log import heads, noticing
from changes.log.appender import Appender
from changes.log.heads import HeadState
from changes.models import Audit, HeldRecord
from changes.pipeline import batches, deploys
from changes.pipeline.batches import Drafter
from changes.pipeline.holds import Holds
from changes.pipeline.timeouts import TimeLimit
from changes.utils import sql
from changes.utils.garbage import collecting_rarely

# A batch begins no further part after so long, and a part describes no further write.
SECONDS = 0.5

# Sent with a snapshot `feed` and a lock `timeout`, before held writes are dropped.
dropping_writes = Signal()


class Outcome(NamedTuple):
    # Whether the batch has left writes, or made requests, for another.
    has_more: bool
    # The records that have just failed.
    failed: list[HeldRecord]


def can_overlap() -> bool:
    """Whether a second connection can append one part of a batch while the next is described."""
    return backend.transactions.CAN_OVERLAP and connection.get_autocommit()


@collecting_rarely()
def run(feed: Feed, read: Callable[[], Batch], *, seconds_each: float, timeout: float) -> Outcome:
    """Describe each write within `seconds_each`, and wait for the head for `timeout` seconds.

    Raises LostRace if the batch must be read again. Its first drafts may have been stored by then.
    """
    overlaps, is_nested, has_requests = can_overlap(), not connection.get_autocommit(), False
    with ExitStack() as stack:
        with backend.transactions.short_snapshot(sql.LOCK_SECONDS, seconds_each + sql.IDLE_SECONDS):
            if not ((head := heads.read(feed)) and deploys.is_in_charge(feed, head.code)):
                raise sql.LostRace("The feed is being restored or deployed.")
            noticed.use(feed, head.reads)
            batch = read()
            appender = stack.enter_context(closing(Appender(feed, head, batch, timeout)))
            if overlaps and len(batch.writes) > batches.PART:
                appender.connect()
            drafter = _drafter(feed, head, batch, seconds_each, is_nested)
            for draft in drafter.drafts(SECONDS):
                has_more = batch.is_cut or draft.span.stop < len(batch.writes)
                has_requests |= bool(draft.requests)
                if (lost := drafter.limit.lost) is not None:
                    # The allowance for slow writes begins anew with the next backlog.
                    draft.slow_seconds = orjson.dumps(lost if has_more else {}).decode()
                # What follows from these is stored before the writes leave the outbox.
                if draft.wants_audit or draft.holds.drops_writes or noticed.has_unsaved(feed):
                    appender.is_interrupted = True
                appender.add(draft)
                if appender.is_interrupted:
                    break
        if draft.wants_audit:
            with backend.transactions.short(timeout):
                Audit.request(feed.name)
        if draft.holds.drops_writes:
            dropping_writes.send(None, feed=feed, timeout=timeout)
        has_noticed = noticing.save(feed)
        appender.finish()
    if has_noticed:
        noticing.reads_stored.send(None, feed=feed)
    return Outcome(has_more or has_requests, drafter.holds.failed_records())


def _drafter(
    feed: Feed, head: HeadState, batch: Batch, seconds_each: float, is_nested: bool
) -> Drafter:
    writes = deploys.without_earlier_descriptions(feed, batch.writes)
    holds = Holds(feed, head.clock, batch)
    # No queued write waits for a retry, so a retry has no allowance to use up.
    lost = None if holds.is_retry else orjson.loads(head.slow_seconds or "{}")
    # A record may be held because it had no description yet, and so no known scopes. Unless a
    # repair of the snapshot will mend that, its retry must go on failing.
    knows_all = head.knows_all and (feed.snapshot or not holds.is_retry)
    limit = TimeLimit(seconds_each, lost)
    # The caller's transaction may have no snapshot, so a record may have been held since.
    has_holds = bool(head.retry_at) or is_nested
    return Drafter(feed, writes, holds, limit, knows_all, head.is_filling, has_holds)
