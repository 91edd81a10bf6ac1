"""Finds the subscriptions that have something to do."""

from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Exists, OuterRef

from changes import claims
from changes.feeds import registry
from changes.log import cursors, ends, reading
from changes.log.cursors import Cursor
from changes.log.ends import End
from changes.models import ScopeEntry
from changes.recovery import identity, witness
from changes.subscriptions import failed_deliveries, leases
from changes.subscriptions.declarations import MIRROR
from changes.subscriptions.leases import Table
from changes.subscriptions.models import BaseSubscription, FailedDelivery
from changes.utils import sql
from changes.utils.among import among
from changes.utils.times import SECOND

# How often a quiet scope's cursor follows the head, so that it does not expire.
QUIET = timedelta(minutes=1)
# How often an idle mirror checks whether its destination was emptied or restored. With many
# mirrors, one checks in each `PROBE_GAP`.
PROBE, PROBE_GAP = 5 * SECOND, SECOND


class Scan(NamedTuple):
    due: list[BaseSubscription]
    # The head of each feed whose next event a subscription is waiting for, and an urgent one.
    heads: dict[str, int]
    urgent_heads: dict[str, int]


def scan(
    tables: Iterable[Table],
    busy: Collection[str] = (),
    names: Collection[str] = (),
    catch_up: Callable[[End], Cursor] = lambda end: reading.catch_up(end.feed).end,
) -> Scan:
    """Find the due subscriptions that have no lease and are not `busy`, among `names` if given."""
    now, found, feeds = sql.clock(), Scan([], {}, {}), ends.read()
    heads, accepted = dict[str, Cursor](), identity.accepted()
    for table in tables:
        free = leases.allowed(table, accepted).filter(paused="", feed__in=feeds)
        free = free.exclude(claims.is_held(leases.LEASE) | leases.is_waiting(now))
        rows = [it for it in free if it.pk not in busy and (it.pk in names or not names)]
        # A mirror notices a restore by its own cursor.
        if any(row.kind != MIRROR for row in rows):
            witness.record_use()
        for name in {row.feed for row in rows} - heads.keys():
            heads[name] = catch_up(feeds[name])
        # Check the scopes after `catch_up`, which may have numbered events in them.
        scoped = [row.pk for row in rows if row.scope and row.position < heads[row.feed].position]
        with_work = _with_entries(table, scoped) if scoped else set()
        probe = max(PROBE, PROBE_GAP * sum(row.kind == MIRROR for row in rows))
        if any(row.has_failed_deliveries for row in rows):
            failed = FailedDelivery.objects.filter(failed_deliveries.is_due(now))
            with_work.update(failed.values_list("subscription", flat=True).distinct())
        for row in rows:
            if row.pk in with_work or _is_due(row, heads[row.feed], now, probe):
                found.due.append(row)
            found.heads[row.feed] = heads[row.feed].position
            if row.is_urgent:
                found.urgent_heads[row.feed] = found.heads[row.feed]
    if found.due:
        # Check for a restore, which may have brought back a paused or removed subscription.
        witness.check()
    return found


def _is_due(row: BaseSubscription, head: Cursor, now: int, probe: int) -> bool:
    cursor, idle = cursors.decode(row.cursor)[0], abs(now - row.held_at)
    if row.pending_resync or row.failures or (row.kind == MIRROR and idle > probe):
        return True
    is_behind = cursor.epoch == head.epoch and cursor.position < head.position
    if not (is_behind and row.scope_key and cursor.place is None):
        return cursor != head
    quiet = min(QUIET, (registry[row.feed].retention or 4 * QUIET) / 4).total_seconds() * SECOND
    return idle > quiet


def _with_entries(table: Table, ids: list[str]) -> set[str]:
    """The ids of the subscriptions whose scope has an event after their cursor."""
    later = ScopeEntry.objects.filter(key=OuterRef("scope_key"), position__gt=OuterRef("position"))
    return set(table.objects.filter(Exists(later), among("id", ids)).values_list("pk", flat=True))
