"""The one way from outbox rows to events, for the queue and for retries alike.

load, describe, decide    with no lock, from one snapshot. The project's code runs only here
lock, validate, append    the engine's code alone. It fails if what was read has changed
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import orjson
from django.db import connection

from changes.backends import backend
from changes.capture.outbox import Batch
from changes.feeds import Feed
from changes.log import heads
from changes.log.appender import Appender
from changes.models import HeldRecord
from changes.pipeline import batches, deploys, timeouts
from changes.pipeline.batches import Drafter
from changes.pipeline.holds import Holds
from changes.pipeline.timeouts import TimeLimit
from changes.utils import sql
from changes.utils.garbage import collecting_rarely

# A batch ends after the write that it is describing at this time.
SECONDS = 0.5

# Gives a batch and, for a retry, the held records that its writes belong to.
Read = Callable[[], tuple[Batch, Sequence[HeldRecord] | None]]


class Outcome(NamedTuple):
    # Whether the batch has left writes, or made requests, for another.
    has_more: bool
    # The records that have just failed.
    failed: list[HeldRecord]


@collecting_rarely()
def run(feed: Feed, read: Read, *, seconds_each: float, timeout: float) -> Outcome:
    """Describe each write within `seconds_each`, and wait for the head for `timeout` seconds.

    Raises LostRace if the batch must be read again. Its first drafts may have been stored by then.
    """
    can_overlap = backend.transactions.CAN_OVERLAP and connection.get_autocommit()
    with ExitStack() as stack:
        with backend.transactions.short_snapshot(sql.LOCK_SECONDS, seconds_each + sql.IDLE_SECONDS):
            if not ((head := heads.read(feed)) and deploys.is_in_charge(feed, head.code)):
                raise sql.LostRace("The feed is being restored or deployed.")
            batch, retried = read()
            batch = replace(batch, writes=deploys.without_earlier_descriptions(feed, batch.writes))
            appender = stack.enter_context(closing(Appender(feed, head, batch, timeout)))
            if can_overlap and len(batch.writes) > batches.PART:
                appender.connect()
            lost, is_queue = orjson.loads(head.slow_seconds or "{}"), retried is None
            limit = TimeLimit(seconds_each)
            if is_queue:
                limit.allowance, limit.lost = timeouts.ALLOWANCE_SECONDS, lost
            holds = Holds(feed, head.clock, retried)
            # A record may be held because it had no description yet, and so no known scopes.
            # Unless a repair of the snapshot will mend that, its retry must go on failing.
            knows_all = head.knows_all and (is_queue or feed.snapshot)
            drafter = Drafter(
                feed, batch.writes, holds, limit, knows_all, head.is_filling, bool(head.retry_at)
            )
            has_requests = False
            for draft in drafter.drafts(SECONDS):
                has_more = batch.is_cut or draft.span.stop < len(batch.writes)
                has_requests |= bool(draft.requests)
                # The allowance begins anew with the next backlog.
                draft.slow_seconds = dict(lost) if has_more or not is_queue else {}
                appender.add(draft)
                if appender.is_interrupted:
                    break
        appender.finish()
    return Outcome(has_more or has_requests, [holds.records[key] for key in holds.failed])
