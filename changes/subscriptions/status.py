"""A subscription's state, as the commands print it. The output never holds a secret."""

from dataclasses import asdict
from typing import Any, NamedTuple

from changes.feeds import registry
from changes.log import reading
from changes.models import Description, Event
from changes.subscriptions import actions, check_results, failed_deliveries, registration
from changes.subscriptions.declarations import MIRROR, declared
from changes.subscriptions.lag import Lag
from changes.subscriptions.models import BaseSubscription, FailedDelivery
from changes.utils.text import many
from changes.utils.times import format_time, time_of

MOST_LISTED = 10


class Named(NamedTuple):
    # Empty for a record of the snapshot whose event has been pruned.
    id: str
    record_type: str
    record_id: str


def event_at(feed: str, at: int) -> Named | None:
    """By its position, or its place in the snapshot."""
    events = Event.objects.filter(feed=feed, position=at)
    if found := events.values_list("uid", "record_type", "record_id").first():
        return Named(*found)
    described = Description.objects.filter(feed=feed, place=at).first()
    return Named("", described.source.partition("#")[0], described.record_id) if described else None


def failing_event(row: BaseSubscription) -> Named | None:
    is_known = row.failures and row.failing_at is not None
    return event_at(row.feed, row.failing_at or 0) if is_known else None


def every() -> list[BaseSubscription]:
    """All subscriptions, including declared ones that `migrate` has not stored yet."""
    rows = actions.every()
    return [*not_stored(rows), *rows]


def not_stored(rows: list[BaseSubscription]) -> list[BaseSubscription]:
    """An unsaved row for each declaration that is not among `rows`."""
    names = {row.pk for row in rows}
    new = [registration.as_row(it) for it in declared.values() if it.name not in names]
    for row in new:
        row.identity = row.accepted_identities[0]
    return [*new]


def of_feeds(feed: str = "") -> list[BaseSubscription]:
    """The subscriptions of one declared feed, or of all."""
    return [it for it in actions.every() if it.feed in registry and feed in ("", it.feed)]


def after_a_new_epoch(lag: Lag) -> str:
    """What the subscription would get if its feed's epoch were rotated now."""
    row, count = lag.row, lag.events_before_a_new_epoch
    if row.kind == MIRROR:
        gets = "a rebuild from the snapshot. Its copy stays until the new one is whole"
    else:
        older = many(count, "event", or_more=count >= lag.most)
        gets = f"the {older} that it is behind by, then " * bool(count) + "an order to resync"
        gets += ", then the whole snapshot" if row.resyncs_with_snapshot else ", and no snapshot"
    return (
        f"{'Once it runs again, it' if row.obstacle or row.paused_because else 'It'} gets {gets}."
    )


def show(row: BaseSubscription) -> dict[str, Any]:
    if row.cursor and row.feed in registry:
        # Number the backlog, so that the lag counts only events that are for this subscription.
        reading.catch_up(registry[row.feed])
    lag, failed = Lag(row), failed_deliveries.of(row)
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
        "is_unattended": lag.is_unattended,
        "unattended_seconds": lag.unattended_seconds,
        "resync_because": lag.resync_because or None,
        "failures": row.failures,
        "failing_event": (event := failing_event(row)) and event._asdict(),
        "failed_deliveries": failed.count(),
        "oldest_failed_deliveries": [*map(_failed, failed.order_by("pk")[:MOST_LISTED])],
        "last_error": row.last_error or None,
        "last_error_at": time_text(row.last_error_at),
        "retry_at": time_text(row.next_retry),
        **_checks(row),
        "skipped": [
            {"at": time_text(at), "by": by, "event": event, "error": error}
            for at, by, event, error in row.skipped
        ],
    }


def show_result(result: check_results.Result) -> dict[str, Any]:
    keys = ("type", "id", "problem")
    return asdict(result) | {
        "differing": [dict(zip(keys, it, strict=True)) for it in result.differing]
    }


def _checks(row: BaseSubscription) -> dict[str, Any]:
    if not (it := check_results.of(row)):
        return {}
    return {
        "requested": it.requested or None,
        "last_check": it.last and {"at": time_text(it.ended_at), **show_result(it.last)},
        "check_error": it.error or None,
    }


def _failed(it: FailedDelivery) -> dict[str, Any]:
    return {
        "event": Named(it.event_uid, it.record_type, it.record_id)._asdict(),
        "failures": it.failures,
        "error": it.error or None,
        "retry_at": time_text(it.retry_at or 0),
    }


def time_text(microseconds: int) -> str | None:
    return format_time(time_of(microseconds)) if microseconds else None
