"""Finds the subscriptions that have something to do."""

from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Exists, OuterRef

from changes import claims
from changes.backends import backend
from changes.feeds import Feed, registry
from changes.log import cursors, reading
from changes.log.reading import Page
from changes.models import ScopeEntry
from changes.recovery import witness
from changes.subscriptions import leases
from changes.subscriptions.declarations import MIRROR
from changes.subscriptions.leases import Table
from changes.subscriptions.models import BaseSubscription
from changes.utils import sql
from changes.utils.among import among
from changes.utils.times import SECOND

# How often a quiet scope's cursor follows the head, so that it does not expire.
QUIET = timedelta(minutes=1)
# How often an idle mirror checks whether its destination was emptied or restored.
PROBE = 5 * SECOND


class Scan(NamedTuple):
    due: list[BaseSubscription]
    # The head of each feed whose next event an urgent subscription is waiting for.
    heads: dict[str, int]


def scan(
    tables: Iterable[Table],
    busy: Collection[str] = (),
    names: Collection[str] = (),
    catch_up: Callable[[Feed], Page] = reading.catch_up,
) -> Scan:
    """Find the due subscriptions that have no lease and are not `busy`, among `names` if given."""
    now, found, pages = sql.clock(), Scan([], {}), dict[str, Page]()
    for table in tables:
        free = leases.allowed(table).filter(paused="")
        free = free.exclude(claims.is_held(leases.LEASE) | leases.is_waiting(now))
        rows = [it for it in free if it.pk not in busy and (it.pk in names or not names)]
        for name in {row.feed for row in rows} - pages.keys():
            pages[name] = catch_up(registry[name])
        # Check the scopes after `catch_up`, which may have numbered events in them.
        scoped = [row.pk for row in rows if row.scope and row.position < pages[row.feed].head]
        with_entries = _with_entries(table, scoped) if scoped else set()
        for row in rows:
            if row.pk in with_entries or _is_due(row, pages[row.feed], now):
                found.due.append(row)
            if row.is_urgent:
                found.heads[row.feed] = pages[row.feed].head
    if found.due:
        # Check for a restore, which may have brought back a paused or removed subscription.
        witness.check(remember=False)
    return found


def _is_due(row: BaseSubscription, page: Page, now: int) -> bool:
    cursor, idle = cursors.decode(row.cursor)[0], abs(now - row.held_at)
    if row.pending_resync or row.failures or (row.kind == MIRROR and idle > PROBE):
        return True
    is_behind = cursor.epoch == page.epoch and cursor.position < page.head
    if not (is_behind and row.scope_key and cursor.place is None):
        return cursor != page.end
    quiet = min(QUIET, (registry[row.feed].retention or 4 * QUIET) / 4).total_seconds() * SECOND
    return idle > quiet


def _with_entries(table: Table, ids: list[str]) -> set[str]:
    """The ids of the subscriptions whose scope has an event after their cursor."""
    later = ScopeEntry.objects.filter(key=OuterRef("scope_key"), position__gt=OuterRef("position"))
    return set(table.objects.filter(Exists(later), among("id", ids)).values_list("pk", flat=True))


def has_news(heads: dict[str, int]) -> bool:
    """Whether any feed has a backlog or a new head. This is far cheaper than `scan`."""
    backlog = backend.outbox.HAS_BACKLOG
    query = f"SELECT position != %(head)s OR {backlog} FROM changes_head WHERE feed = %(feed)s"
    with backend.transactions.unserialized():
        answers = (sql.run(query, {"feed": feed, "head": head}) for feed, head in heads.items())
        return any(rows and rows[0][0] for rows in answers)
