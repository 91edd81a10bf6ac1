"""Describes a subscription's state and lag for the admin's pages."""

from changes.admin.markup import Link, counted, moment
from changes.subscriptions import failed_deliveries
from changes.subscriptions.actions import OBSTACLES
from changes.subscriptions.declarations import MIRROR
from changes.subscriptions.lag import Lag
from changes.subscriptions.models import BaseSubscription, FailedDelivery
from changes.utils.times import time_of


def state(row: BaseSubscription) -> str:
    if row.obstacle:
        return f"It does not run, since {OBSTACLES[row.obstacle]}."
    if row.state == "failing" and row.is_stalled:
        return "Stalled. Resume gives up the batch that is running, and tries it again."
    if row.state == "failing":
        since, retry = moment_of(row.failing_since), moment_of(row.retry_at)
        return f"Failing since {since}. The next try is due at {retry}."
    return f"Paused: {row.paused_because}" if row.paused_because else "Active"


def failed(row: BaseSubscription) -> Link | str:
    if not (count := failed_deliveries.of(row).count() if row.has_failed_deliveries else 0):
        return ""
    text = f"{count:,} failed {'delivery' if count == 1 else 'deliveries'}"
    return Link(text, FailedDelivery, query={"subscription": row.pk})


def outlook(row: BaseSubscription) -> list[str]:
    """The subscription's state, and whether a resync is coming."""
    lag = Lag(row)
    return [state(row), *([f"{_coming(lag)}."] if lag.resync_because else [])]


def behind(lag: Lag) -> str:
    """The lag in brief, for a list. It skips the costly count of events."""
    if lag.resync_because:
        return _coming(lag)
    if lag.is_in_snapshot:
        return f"In the snapshot, for {lag.seconds:,.0f} s"
    return f"{lag.seconds:,.0f} s behind" if lag.seconds else "None"


def lag(it: Lag) -> list[str]:
    plain = f"{counted(it.events, 'event')}, for {it.seconds:,.0f} s" if it.events else "None"
    return resync(it) or [plain]


def resync(it: Lag) -> list[str]:
    """Sentences that describe the coming resync. Empty if none is coming."""
    if not it.resync_because:
        return []
    if it.row.kind == MIRROR:
        return ["Its copy will be built anew.", f"The reason: “{it.resync_because}”"]
    if not it.is_resync_next:
        sent = "It gets the events from before the new epoch, and then an order to resync."
    elif it.events:
        sent = f"An order to resync will be sent, and then {counted(it.events, 'event')}."
    else:
        sent = "Only an order to resync will be sent."
    return [sent, f"It says: “{it.resync_because}”"]


def last_error(row: BaseSubscription) -> str:
    if not row.last_error:
        return ""
    at = moment_of(row.last_error_at) if row.last_error_at else "Time unknown"
    return f"{at}: {row.last_error}"


def moment_of(microseconds: int) -> str:
    return moment(time_of(microseconds))


def _coming(lag: Lag) -> str:
    if lag.row.kind == MIRROR:
        return "A rebuild comes next"
    return f"An order to resync comes {'next' if lag.is_resync_next else 'after the older events'}"
