"""Describes a subscription's state, lag and checks for the admin's pages."""

import re

from django.utils.html import format_html
from django.utils.text import Truncator

from changes.admin.markup import Link, counted, moment, warning
from changes.log import liveness
from changes.subscriptions.actions import OBSTACLES
from changes.subscriptions.check_results import Checks
from changes.subscriptions.declarations import MIRROR
from changes.subscriptions.lag import Lag
from changes.subscriptions.models import BaseSubscription, FailedDelivery
from changes.utils.text import many
from changes.utils.times import time_of

# A list counts no more of each subscription's events, so that it stays quick.
MOST_IN_LISTS = 1000
# The most webhooks on a page that is not paged.
MOST_LISTED = 200
UNATTENDED = "Nothing is running it."
NO_UPKEEP = "No upkeep is running, so this may have to wait."


def state(lag: Lag) -> str:
    if (row := lag.row).obstacle:
        return f"It does not run, since {OBSTACLES[row.obstacle]}."
    if row.paused_because:
        return f"Paused: {row.paused_because}"
    if lag.is_unattended:
        failing = f" It has been failing since {moment_of(row.failing_since)}."
        return UNATTENDED + failing * bool(row.failures)
    if row.is_stalled:
        return "Stalled. Resume gives up the batch that is running, and tries it again."
    if row.failures:
        since, retry = moment_of(row.failing_since), moment_of(row.retry_at)
        return f"Failing since {since}. The next try is due at {retry}."
    return "Active"


def marked_state(lag: Lag) -> str:
    """The state, with its first words as a warning unless the subscription is running well."""
    text = state(lag)
    if not (start := re.match(r"Failing|[^.,:]*[.,:]", text)):
        return text
    return format_html("{}{}", warning(start[0]), text[start.end() :])


def if_no_upkeep() -> list[str]:
    """A sentence for the outcome of a verb that leaves its work to `upkeep`."""
    return [] if liveness.is_running() else [NO_UPKEEP]


def failed_deliveries(count: int) -> str:
    return f"{count:,} failed {'delivery' if count == 1 else 'deliveries'}"


def failed(row: BaseSubscription, count: int) -> Link | str:
    query = {"subscription": row.pk}
    return Link(failed_deliveries(count), FailedDelivery, query=query) if count else ""


def behind(lag: Lag) -> str:
    """The lag in brief."""
    if lag.resync_because:
        return _coming(lag)
    if not lag.is_behind:
        return "None"
    events = many(lag.events, "event", or_more=lag.events >= lag.most)
    return (
        f"{events} behind{', in the snapshot' * lag.is_in_snapshot}, for {_duration(lag.seconds)}"
    )


def lag(it: Lag) -> list[str]:
    return resync(it) or [behind(it)]


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def checks(it: Checks) -> list[str]:
    """The last check's result, and what has become of any request for another."""
    said = [_last_check(it)] if it.last or not it.error else []
    if it.error:
        said.append(warning(f"{moment_of(it.failed_at)}: {Truncator(it.error).chars(300)}"))
    if it.requested and it.is_under_way:
        said.append(f"A {it.requested} is under way.")
    elif it.requested and liveness.is_running():
        said.append(f"A {it.requested} is waiting for upkeep.")
    elif it.requested:
        said.append(warning(f"A {it.requested} is waiting, and nothing is running it."))
    return said


def _last_check(it: Checks) -> str:
    if not (last := it.last):
        return "Never checked"
    at = moment_of(it.ended_at)
    records = many(last.records, "record")
    if not last.differences:
        said = [f"No differences in {records}."]
    elif last.is_repaired:
        mended = last.differences - last.undescribed
        said = [f"Repaired {many(mended, 'difference')} in {records}."]
    else:
        said = [f"{many(last.differences, 'difference')} in {records}."]
    if last.undescribed:
        said.append(f"The feed's function fails for {last.undescribed:,}, which no repair mends.")
    if last.pending:
        said.append(f"Left out {last.pending:,} whose events it had yet to get.")
    if it.is_of_an_earlier_copy:
        said.append("A rebuild has begun since.")
    elif last.rebuild_reason:
        said.append(f"The copy was {'rebuilt' if last.is_repaired else 'due for a rebuild'}.")
    text = f"{at}: {' '.join(said)}"
    return warning(text) if it.wrong else text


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
