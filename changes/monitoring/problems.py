"""What the health check reports. Anyone may ask, so it names no record, error or address."""

import logging
from collections.abc import Iterator

from django.core.exceptions import ImproperlyConfigured
from django.db import Error

from changes.backends import backend
from changes.errors import RetryLater
from changes.feeds import Feed, registry
from changes.log import backlog, ends, outages, reading
from changes.subscriptions import actions
from changes.subscriptions.lag import lags_of
from changes.subscriptions.models import BaseSubscription
from changes.utils import sql

logger = logging.getLogger(__name__)

NEGLECT_SECONDS = 60
LOCK_SECONDS = 2


def find() -> list[str]:
    found: list[str] = []
    try:
        # Fail soon if the tables are locked, or each poll would tie up a web worker.
        with backend.transactions.short_snapshot(LOCK_SECONDS, sql.IDLE_SECONDS):
            ends.read()
            subscriptions = actions.every()
        for feed in registry.values():
            found += _of_feed(feed)
        lags = lags_of(subscriptions)
        found += [_neglect(it.row) for it in lags if it.unattended_seconds > NEGLECT_SECONDS]
    except RetryLater as refusal:
        found.append(refusal.message)
    except (Error, ImproperlyConfigured) as error:
        logger.error("The health check cannot read the feeds: %s", error)
        found.append("The feeds cannot be read. The server's log has the cause.")
    return found


def check_backlog(feed: Feed) -> None:
    """Raises the cause if readers who have caught up would get no answer."""
    if reading.peek(feed).backlog:
        backlog.check(feed)


def _of_feed(feed: Feed) -> Iterator[str]:
    try:
        check_backlog(feed)
    except backlog.Stuck as refusal:
        yield refusal.message
    yield from map(str, outages.outages_of(feed))


def _neglect(row: BaseSubscription) -> str:
    cause = "It is paused, since this database is a copy." * row.is_in_a_copy
    cause = "Its declaration has changed. Run migrate." if row.obstacle else cause
    return (
        f"The {row.kind} {row} has work, and nothing has run it for {NEGLECT_SECONDS} s."
        f" {cause or 'Check that upkeep is running.'}"
    )
