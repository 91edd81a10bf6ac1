"""A subscription's state, as the commands print it. The output never holds a secret."""

from typing import Any

from changes.feeds import registry
from changes.log import reading
from changes.subscriptions import actions, registration
from changes.subscriptions.declarations import declared
from changes.subscriptions.lag import Lag
from changes.subscriptions.models import BaseSubscription
from changes.utils.times import format_time, time_of


def every() -> list[BaseSubscription]:
    """All subscriptions, including declared ones that `migrate` has not stored yet."""
    rows = actions.every()
    names = {row.pk for row in rows}
    new = [registration.as_row(it) for it in declared.values() if it.name not in names]
    for row in new:
        row.identity = row.accepted_identities[0]
    return [*new, *rows]


def show(row: BaseSubscription) -> dict[str, Any]:
    if row.cursor and row.feed in registry:
        # Number the backlog, so that the lag counts only events that are for this subscription.
        reading.catch_up(registry[row.feed])
    lag = Lag(row)
    return {
        "name": row.pk,
        "kind": row.kind,
        "feed": row.feed,
        "scope": {row.scope: row.scope_value} if row.scope else None,
        "target": row.target or None,
        "state": row.state,
        "paused_because": row.paused_because or None,
        "cursor": row.cursor or None,
        "lag_events": lag.events,
        "lag_seconds": lag.seconds,
        "resync_because": lag.resync_because or None,
        "failures": row.failures,
        "last_error": row.last_error or None,
        "last_error_at": time_text(row.last_error_at),
        "retry_at": time_text(row.next_retry),
        "skipped": [
            {"at": time_text(at), "by": by, "event": event, "error": error}
            for at, by, event, error in row.skipped
        ],
    }


def time_text(microseconds: int) -> str | None:
    return format_time(time_of(microseconds)) if microseconds else None
