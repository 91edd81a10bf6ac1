"""Where a webhook stands. It never holds a secret."""

from typing import Any

from changes.utils import sql
from changes.utils.times import format_time, time_of
from changes.webhooks import signing
from changes.webhooks.lag import lag_of
from changes.webhooks.models import Webhook


def show(webhook: Webhook) -> dict[str, Any]:
    lag = lag_of(webhook)
    return {
        "id": webhook.pk,
        "feed": webhook.feed,
        "url": webhook.url,
        "scope": {webhook.scope: webhook.scope_value} if webhook.scope else None,
        "state": webhook.state,
        "paused_because": webhook.paused_because or None,
        "cursor": webhook.cursor,
        "lag_events": lag.events,
        "lag_seconds": lag.seconds,
        "resync_because": lag.resync_because or None,
        "failures": webhook.failures,
        "last_error": webhook.last_error or None,
        "last_error_at": _time(webhook.last_error_at),
        "retry_at": _time(webhook.next_retry),
        "old_secrets_until": [*map(_time, signing.old_secret_ends(webhook, sql.clock()))],
    }


def _time(microseconds: int) -> str | None:
    return format_time(time_of(microseconds)) if microseconds else None
