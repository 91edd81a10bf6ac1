"""Decides when readers are told of held records, and reports those of which they are not.

A few records whose own writes raise are bad records, and are given up after a minute. Anything else
looks like an outage of something that the function needs, so readers keep what they have.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Max, Min, OuterRef, Q, QuerySet, Subquery

from changes.backends import backend
from changes.capture import outbox
from changes.capture.outbox import Operation, Request
from changes.errors import being_restored
from changes.feeds import Feed
from changes.log import heads, numbering
from changes.log.heads import HeadState
from changes.models import Cause, HeldRecord, OutboxRow
from changes.pipeline import holds
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.times import SECOND, format_time, time_of

logger = logging.getLogger(__name__)

# If more of a model's records are held, none is given up.
MOST_BAD_RECORDS = 10
BETWEEN_EPOCHS = 600 * SECOND
# A record that is due to be given up counts as an outage only after this much longer.
GIVING_UP_TAKES = 10 * SECOND


class Outage(NamedTuple):
    feed: str
    source: str
    # The held records of which readers have not been told, and since when the first is held.
    records: int
    since: datetime

    def __str__(self) -> str:
        return (
            f"{self.feed}: the function for {self.source} has been failing or slow since"
            f" {format_time(self.since)}. Held records: {self.records}. Readers keep what they"
            " have, and retries go on."
        )


def outages_of(feed: Feed) -> list[Outage]:
    """For each model whose held records are many, or old and not about to be given up."""
    untold, old = Q(given_up_through=None), sql.clock() - holds.GIVE_UP_AFTER
    is_stale = Q(raised_at=None, since__lte=old) | Q(raised_at__lte=old - GIVING_UP_TAKES)
    sources = HeldRecord.objects.filter(feed=feed.name).values_list("source").order_by("source")
    rows = sources.annotate(
        failed=Count("pk", filter=Q(cause__in=[Cause.RAISED, Cause.SLOW])),
        stale=Count("pk", filter=untold & is_stale),
        records=Count("pk", filter=untold),
        first=Min("since", filter=untold),
    )
    return [
        Outage(feed.name, source, records, time_of(first))
        for source, failed, stale, records, first in rows
        if records and (stale or failed > MOST_BAD_RECORDS)
    ]


def crowded_sources(feed: Feed) -> set[str]:
    """Those with too many held records for any to be given up."""
    held = HeldRecord.objects.filter(feed=feed.name)
    return {
        it.name for it in feed.sources if held.filter(source=it.name)[MOST_BAD_RECORDS:].exists()
    }


def give_up_overdue(feed: Feed, failed: Sequence[HeldRecord], were_crowded: set[str]) -> None:
    """For records whose retry has just failed, given the `crowded_sources` before that retry.

    An outage may have ended in mid-retry, and left only the few records that came first.
    """
    limit, held = sql.clock() - holds.GIVE_UP_AFTER, HeldRecord.objects.filter(feed=feed.name)
    late = [
        it for it in failed if it.raised_at and it.raised_at <= limit and not it.given_up_through
    ]
    sources = {it.source for it in late} - were_crowded
    sources -= crowded_sources(feed) if sources else set()
    if not sources:
        return
    with backend.transactions.short(numbering.TIMEOUT):
        # A migration may yet make the records describable.
        if not (head := heads.lock(feed)) or head.is_migrating:
            return
        overdue = held.filter(source__in=sources, raised_at__lte=limit)
        if feed.snapshot:
            overdue = overdue.filter(pk__in=[it.pk for it in late])
        elif head.dropped_at and abs(head.clock - head.dropped_at) < BETWEEN_EPOCHS:
            return
        _give_up(feed, head, overdue, epochs.SERVER)


def give_up(feed: Feed, records: QuerySet[HeldRecord], operator: str) -> int:
    """Tell readers of these held records now, whatever the cause. Returns how many were new."""
    if not (records := records.filter(feed=feed.name, given_up_through=None)).exists():
        return 0
    with backend.transactions.short(sql.IDLE_SECONDS):
        if not (head := heads.lock(feed)):
            raise being_restored()
        count = _give_up(feed, head, records, operator)
    numbering.try_number(feed)
    return count


def _give_up(feed: Feed, head: HeadState, records: QuerySet[HeldRecord], by: str) -> int:
    untold = records.filter(given_up_through=None).order_by("since", "source", "row_id")
    if not (first := untold.first()):
        return 0
    count = _request_deletions(feed, untold) if feed.snapshot else _mark_writes(head, untold)
    reason = f"{holds.name_some([first], count)}{holds.UNDESCRIBED}{first.error}"
    logger.error("The feed %s gives up, as %s has decided. %s", feed.name, repr(by), reason)
    if not feed.snapshot:
        holds.schedule(feed.name)
        heads.revise(feed.name, dropped_at=head.clock)
        epochs.rotate(by=by, reason=reason, feed=feed.name)
    return count


def _request_deletions(feed: Feed, records: QuerySet[HeldRecord]) -> int:
    requests = defaultdict[str, list[Request]](list)
    for name, row_id in records.values_list("source", "row_id"):
        requests[name].append(Request(Operation.GIVE_UP, row_id))
    for source in feed.sources:
        outbox.request(source, requests[source.name])
    return sum(map(len, requests.values()))


def _mark_writes(head: HeadState, records: QuerySet[HeldRecord]) -> int:
    """Their writes so far are dropped if they fail once more. One epoch stands for them all."""
    writes = OutboxRow.objects.filter(feed=OuterRef("feed"), held_by=OuterRef("pk"))
    last = Subquery(writes.values("held_by").annotate(last=Max("id")).values("last"))
    return records.update(given_up_through=last, retry_at=head.clock)
