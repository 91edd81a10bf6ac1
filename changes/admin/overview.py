"""The head of the status page: whether everything is in step, and each subscription's row."""

from dataclasses import dataclass, field
from typing import Any

from django.db.models import Case, Q, When
from django.http import HttpRequest
from django.utils.text import Truncator

from changes.admin import subscription_text as wording
from changes.admin.markup import Link, Table, counted, short
from changes.admin.subscription_pages import with_lags
from changes.admin.subscriptions import visible_pages
from changes.log import backlog, liveness
from changes.log.status import FeedStatus
from changes.recovery import identity
from changes.subscriptions import check_results, failed_deliveries, status
from changes.subscriptions.check_results import Checks
from changes.subscriptions.lag import Lag
from changes.subscriptions.models import UNDECLARED, BaseSubscription, Subscription, tables
from changes.utils.text import many

HEADINGS = ("Name", "State", "Lag", "Failures", "Last check")
MOST_REASONS = 8


@dataclass
class Verdict:
    """The answer to "is everything in step?", and its reasons."""

    # What is out of step, and will stay so unless something changes.
    faults: list[str] = field(default_factory=list)
    # What is behind, and is being worked on.
    delays: list[str] = field(default_factory=list)
    # What is in step now, but may not stay so.
    remarks: list[str] = field(default_factory=list)
    # Whether the page leaves out some feeds or subscriptions.
    is_partial: bool = False
    lacks_upkeep: bool = False

    @property
    def level(self) -> str:
        return "bad" if self.faults else "unsettled" if self.reasons else "good"

    @property
    def headline(self) -> str:
        if self.faults:
            return "Not everything is in step."
        if self.delays:
            return "Catching up."
        subject = "Everything shown here" if self.is_partial else "Everything"
        return f"{subject} is in step{', for now' * bool(self.reasons)}."

    @property
    def reasons(self) -> list[str]:
        said = ["No upkeep is running."] * self.lacks_upkeep + [
            *self.faults,
            *self.remarks,
            *self.delays,
        ]
        rest = len(said) - MOST_REASONS
        return [*said[:MOST_REASONS], f"And {rest:,} more, below."] if rest > 1 else said

    def add_feed(self, it: FeedStatus) -> None:
        name = f"The feed {it.feed.name}"
        if it.outages:
            self.faults.append(f"{name} has an outage.")
        elif it.held:
            self.faults.append(f"{name} has {counted(it.held, 'held record')}.")
        if it.backlog and backlog.is_stuck(it.feed):
            self.faults.append(f"{name} has a backlog that is stuck.")
        elif it.backlog:
            self.delays.append(f"{name} has {counted(it.backlog, 'write')} to number.")
        if it.repairs and liveness.is_running():
            self.delays.append(f"{name} has a repair that has not ended.")
        elif it.repairs:
            self.faults.append(f"{name} needs a repair, which waits for upkeep.")

    def add_subscription(self, name: str, lag: Lag, failed: int, checks: Checks | None) -> None:
        row, name = lag.row, f"The {lag.row.kind} {name}"
        stopped = "is paused" if row.state == "paused" else "does not run" * bool(row.obstacle)
        if row.obstacle == UNDECLARED:
            self.remarks.append(f"{name} is no longer declared.")
        elif stopped and (lag.is_behind or not row.cursor):
            self.faults.append(f"{name} is behind, and {stopped}.")
        elif stopped:
            self.remarks.append(f"{name} {stopped}.")
        elif lag.is_unattended:
            self.faults.append(f"{name} is behind, and nothing is running it.")
        elif row.failures:
            self.faults.append(f"{name} is {'stalled' if row.is_stalled else 'failing'}.")
        elif lag.is_behind:
            self.delays.append(f"{name} is behind.")
        if failed:
            self.faults.append(f"{name} has {wording.failed_deliveries(failed)}.")
        if checks and checks.wrong:
            self.faults.append(f"{name} had {many(checks.wrong, 'difference')} when last checked.")
        elif checks and checks.error:
            self.remarks.append(f"{name} could not be checked.")


def subscriptions_table(request: HttpRequest, verdict: Verdict) -> Table | None:
    """The subscriptions that the user may view, troubled ones first. Adds them to `verdict`."""
    visible = {pages.model: pages for pages in visible_pages(request)}
    verdict.is_partial |= any(it not in visible and it.objects.exists() for it in tables())
    rows, is_cut = list[BaseSubscription](), False
    for table in visible:
        if table is Subscription:
            stored = list(table.objects.order_by("pk"))
            rows += [*status.not_stored(stored), *stored]
        else:
            some = _most_troubled(table)
            rows, is_cut = rows + some[: wording.MOST_LISTED], len(some) > wording.MOST_LISTED
    if not rows:
        return None
    verdict.is_partial |= is_cut
    failed, checks = failed_deliveries.counts(), check_results.of_all(rows)
    troubled, others = list[Any](), list[Any]()
    for lag in with_lags(rows):
        pages, before = visible[type(row := lag.row)], len(verdict.faults)
        about = (lag, failed.get(row.pk, 0), checks.get(row.pk))
        verdict.add_subscription(short(pages.caption(row)), *about)
        (troubled if len(verdict.faults) > before else others).append(_cells(pages, *about))
    first = next(iter(visible))
    title = many(len(rows), "subscription") + ", of more" * is_cut
    everything = Link(f"All {first._meta.verbose_name_plural}", first)
    shown: Table = pages.shown(request, Table(title, HEADINGS, troubled + others, everything))
    return shown


def _most_troubled(table: type[BaseSubscription]) -> list[BaseSubscription]:
    """One more than are listed: those that are failing or stopped, and then those furthest back."""
    is_active = Q(failures=0, paused="", identity__in=identity.accepted()) & table.runnable()
    rows = table.objects.order_by(Case(When(is_active, 1), default=0), "position", "pk")
    return list(rows[: wording.MOST_LISTED + 1])


def _cells(pages: Any, lag: Lag, failed: int, checks: Checks | None) -> list[Any]:
    row = lag.row
    name = short(pages.caption(row))
    error = Truncator(row.last_error).chars(200) if row.failures else ""
    failures = [error, *pages.failing_event(row), wording.failed(row, failed)]
    return [
        [Link(name, type(row), row.pk) if row.cursor else name, f"{row.kind} of {row.feed}"],
        wording.marked_state(lag),
        wording.behind(lag) if lag.cursor else "",
        list(filter(None, failures)) or "None",
        wording.checks(checks) if checks else "",
    ]
