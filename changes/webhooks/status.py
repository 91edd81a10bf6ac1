"""Where a webhook stands. It never holds a secret."""

from typing import Any, NamedTuple

from changes.log.status import count, served, unread
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.times import SECOND, format_time, time_of
from changes.webhooks.models import Webhook


class Lag(NamedTuple):
    # Up to `MOST_COUNTED`.
    events: int
    # Since the oldest of them was recorded.
    seconds: float


def lag(webhook: Webhook) -> Lag:
    audiences = served(epochs.current(webhook.feed).serves_test_events)
    unsent = unread(webhook.feed, webhook.scope_key, webhook.position, audiences)
    if (oldest := unsent.values_list("position", flat=True).first()) is None:
        return Lag(0, 0)
    return Lag(count(unsent), round(max(0, sql.clock() - oldest) / SECOND, 3))


def show(webhook: Webhook) -> dict[str, Any]:
    behind = lag(webhook)
    is_retrying = webhook.state == "failing"
    return {
        "id": webhook.pk,
        "feed": webhook.feed,
        "url": webhook.url,
        "scope": {webhook.scope: webhook.scope_value} if webhook.scope else None,
        "state": webhook.state,
        "paused_because": webhook.paused_because or None,
        "cursor": webhook.cursor,
        "lag_events": behind.events,
        "lag_seconds": behind.seconds,
        "failures": webhook.failures,
        "last_error": webhook.last_error or None,
        "retry_at": format_time(time_of(webhook.retry_at)) if is_retrying else None,
    }
