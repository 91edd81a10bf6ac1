"""Where a webhook stands, in the words of the admin's pages."""

from changes.admin.markup import counted, moment
from changes.utils import sql
from changes.utils.times import time_of
from changes.webhooks import signing
from changes.webhooks.lag import Lag, why_resync
from changes.webhooks.models import Webhook


def state(webhook: Webhook) -> str:
    if webhook.state == "no feed":
        return "Nothing is sent, since its feed is no longer declared."
    if webhook.state == "failing":
        since, retry = _moment(webhook.failing_since), _moment(webhook.retry_at)
        return f"Failing since {since}. The next try is due at {retry}."
    return f"Paused: {webhook.paused_because}" if webhook.paused_because else "Active"


def outlook(webhook: Webhook) -> list[str]:
    """Its state, and whether a resync is coming."""
    coming = ["Its next message is an order to resync."] if why_resync(webhook) else []
    return [state(webhook), *coming]


def lag(it: Lag) -> str:
    events = counted(it.events, "event")
    if it.resync_because:
        return f"An order to resync, then {events}" if it.events else "Only an order to resync"
    return f"{events}, for {it.seconds:,.0f} s" if it.events else "None"


def resync(it: Lag) -> list[str]:
    """Empty unless the next message is an order to resync."""
    if not it.resync_because:
        return []
    sent = (
        "An order to resync will be sent in place of the events before it, "
        f"and then {counted(it.events, 'event')}."
        if it.events
        else "Only an order to resync will be sent, in place of the events so far."
    )
    return [sent, f"It says: “{it.resync_because}”"]


def last_error(webhook: Webhook) -> str:
    if not webhook.last_error:
        return ""
    at = _moment(webhook.last_error_at) if webhook.last_error_at else "Time unknown"
    return f"{at}: {webhook.last_error}"


def old_secrets(webhook: Webhook) -> list[str]:
    ends = signing.old_secret_ends(webhook, sql.clock())
    return [f"One signs until {_moment(end)}." for end in ends]


def _moment(microseconds: int) -> str:
    return moment(time_of(microseconds))
