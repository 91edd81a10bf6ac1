"""What a webhook has yet to send: events, an order to resync, or both."""

from datetime import datetime
from typing import NamedTuple

import orjson

from changes.feeds import registry
from changes.log import cursors, reading
from changes.log.status import count, served, unread
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.times import SECOND, microseconds_of
from changes.webhooks.messages import Message
from changes.webhooks.models import Webhook


class Lag(NamedTuple):
    # Those that will be sent, up to `MOST_COUNTED`.
    events: int
    # The age of the oldest event or order to resync that the receiver lacks.
    seconds: float
    # Empty unless the next message is an order to resync.
    resync_because: str = ""


def lag_of(webhook: Webhook) -> Lag:
    audiences = served(epochs.current(webhook.feed).serves_test_events)
    unsent = unread(webhook.feed, webhook.scope_key, webhook.position, audiences)
    oldest = unsent.values_list("position", flat=True).first()
    expired = _why_expired(webhook)
    # An expired cursor's age stays, so that an alert does not end while the receiver is behind.
    events = 0 if expired or oldest is None else count(unsent)
    if webhook.owed:
        order = Message.loads(webhook.owed, webhook.sequence)
        oldest = microseconds_of(datetime.fromisoformat(order.timestamp))
    age = 0 if oldest is None else max(0, sql.clock() - oldest)
    return Lag(events, round(age / SECOND, 3), expired or _why_owed(webhook))


def why_resync(webhook: Webhook) -> str:
    """The same as `Lag.resync_because`, without the cost of counting events."""
    return _why_expired(webhook) or _why_owed(webhook)


def _why_owed(webhook: Webhook) -> str:
    if not webhook.owed:
        return ""
    return str(orjson.loads(Message.loads(webhook.owed, webhook.sequence).data)["message"])


def _why_expired(webhook: Webhook) -> str:
    """The message of the 410 that its cursor would get, if any."""
    if not (feed := registry.get(webhook.feed)):
        return ""
    expiry = reading.peek(feed, cursors.decode(webhook.cursor)[0]).expiry
    return feed.view(feed=feed).explain(expiry) if expiry else ""
