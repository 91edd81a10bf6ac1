"""The one way from outbox rows to events, for the queue and for retries alike.

load, describe, decide    with no lock, from one snapshot. The project's code runs only here
lock, validate, append    the engine's code alone. It fails if what was read has changed
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import orjson
from django.db import connection

from changes.backends import backend
from changes.capture.outbox import Batch
from changes.feeds import Feed
from changes.log import heads
from changes.log.appender import Appender
from changes.log.heads import HeadState
from changes.models import HeldRecord
from changes.pipeline import batches, deploys
from changes.pipeline.batches import Drafter
from changes.pipeline.holds import Holds
from changes.pipeline.timeouts import TimeLimit
from changes.utils import sql
from changes.utils.garbage import collecting_rarely

# A batch begins no further part after so long, and a part describes no further write.
SECONDS = 0.5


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
    overlaps, has_requests = can_overlap(), False
    with ExitStack() as stack:
        with backend.transactions.short_snapshot(sql.LOCK_SECONDS, seconds_each + sql.IDLE_SECONDS):
            if not ((head := heads.read(feed)) and deploys.is_in_charge(feed, head.code)):
                raise sql.LostRace("The feed is being restored or deployed.")
            batch = read()
            appender = stack.enter_context(closing(Appender(feed, head, batch, timeout)))
            if overlaps and len(batch.writes) > batches.PART:
                appender.connect()
            lost = orjson.loads(head.slow_seconds or "{}")
            drafter = _drafter(feed, head, batch, TimeLimit(seconds_each, lost))
            for draft in drafter.drafts(SECONDS):
                has_more = batch.is_cut or draft.span.stop < len(batch.writes)
                has_requests |= bool(draft.requests)
                # The allowance for slow writes begins anew with the next backlog.
                draft.slow_seconds = dict(lost) if has_more or batch.retried is not None else {}
                appender.add(draft)
                if appender.is_interrupted:
                    break
        appender.finish()
    return Outcome(has_more or has_requests, drafter.holds.failed_records())


def _drafter(feed: Feed, head: HeadState, batch: Batch, limit: TimeLimit) -> Drafter:
    writes = deploys.without_earlier_descriptions(feed, batch.writes)
    holds, knows_all = Holds(feed, head.clock, batch.retried), head.knows_all
    if holds.is_retry:
        # No other write waits for a retry, so it has no allowance to use up.
        limit = TimeLimit(limit.seconds, lost=None)
        # A record may be held because it had no description yet, and so no known scopes. Unless a
        # repair of the snapshot will mend that, its retry must go on failing.
        knows_all = knows_all and feed.snapshot
    return Drafter(feed, writes, holds, limit, knows_all, head.is_filling, bool(head.retry_at))
