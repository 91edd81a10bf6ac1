"""The page and the verbs that every kind of subscription has."""

from collections.abc import Iterable
from typing import Any, ClassVar, cast

from django import forms
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator

from changes.admin import subscription_text as wording
from changes.admin.event_records import event_link, record_link
from changes.admin.lists import Rows
from changes.admin.markup import Link, Table, warning
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Part, RecordForm, Verb, unless_refused
from changes.admin.verbs import VerbAdmin
from changes.subscriptions import actions, failed_deliveries, foreground, status
from changes.subscriptions.declarations import FUNCTION, MIRROR
from changes.subscriptions.lag import Lag, lags_of
from changes.subscriptions.models import BaseSubscription, FailedDelivery, with_identities
from changes.subscriptions.workers import UNREADABLE
from changes.utils.times import time_of

STARTS = {
    "now": "Now",
    "start": "The oldest event that is kept",
    "snapshot": "The snapshot",
}


class RestartForm(RecordForm):
    start = forms.ChoiceField(label="From")

    def fit(self, row: BaseSubscription) -> None:
        starts, field = actions.starts_of(row), cast(forms.ChoiceField, self.fields["start"])
        blank = [("", "Choose one")] * (len(starts) > 1)
        field.choices = [*blank, *((it, STARTS[it]) for it in starts)]
        field.error_messages["invalid_choice"] = f"It can restart only from: {', '.join(starts)}."


def _can_skip(row: BaseSubscription) -> bool:
    has_no_event = row.failing_at is None and row.last_error.startswith(UNREADABLE)
    # Failed deliveries have pages of their own.
    if has_no_event or row.has_failed_deliveries:
        return False
    return unless_refused(foreground.check_skippable)(row)


def _can_resume(row: BaseSubscription) -> bool:
    return row.state in ("paused", "failing") and unless_refused(type(row).check_resumable)(row)


def lag_of(row: BaseSubscription) -> Lag:
    """The same for every cell of a page."""
    found: Lag = vars(row).get("lag") or vars(row).setdefault("lag", Lag(row))
    return found


def with_lags(rows: Iterable[BaseSubscription]) -> list[Lag]:
    """Prepare the rows of a list, which share what they can."""
    lags = lags_of(with_identities(rows), wording.MOST_IN_LISTS)
    for lag in lags:
        vars(lag.row)["lag"] = lag
    return lags


def outcome(message: str, *warnings: str) -> Done:
    """For a verb that leaves work to `upkeep`."""
    said = [*warnings, *wording.if_no_upkeep()]
    return Done(" ".join([message, *said]), is_good=not said)


class SubscriptionPages(VerbAdmin):
    fields: ClassVar[Any] = ("feed", "part", "condition", "lag", "dated_error", "failing")

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        rows = super().rows(request, records, older, term)
        with_lags(rows.found)
        return rows

    @admin.display(description="scope")
    def part(self, row: BaseSubscription) -> str:
        return f"{row.scope}={row.scope_value}" if row.scope else "The whole feed"

    @admin.display(description="state")
    def condition(self, row: BaseSubscription) -> str:
        return wording.marked_state(lag_of(row))

    @admin.display(description="lag")
    def behind(self, row: BaseSubscription) -> str:
        return wording.behind(lag_of(row))

    def lag(self, row: BaseSubscription) -> list[str]:
        return wording.lag(lag_of(row))

    @admin.display(description="present error")
    def error(self, row: BaseSubscription) -> str:
        if row.failures:
            return Truncator(wording.last_error(row)).chars(200)
        has_failed = row.has_failed_deliveries and failed_deliveries.of(row).exists()
        return warning("It has failed deliveries.") if has_failed else "-"

    @admin.display(description="last error")
    def dated_error(self, row: BaseSubscription) -> str:
        return wording.last_error(row)

    @admin.display(description="what fails")
    def failing(self, row: BaseSubscription) -> list[Link | str]:
        count = failed_deliveries.of(row).count() if row.has_failed_deliveries else 0
        return list(filter(None, [*self.failing_event(row), wording.failed(row, count)]))

    def failing_event(self, row: BaseSubscription) -> list[Link | str]:
        """The event and the record at which a failing subscription stands."""
        if not row.failures:
            return []
        if event := status.failing_event(row):
            return self.links(row, event)
        lag = lag_of(row)
        if lag.is_resync_next:
            return ["Its rebuild" if row.kind == MIRROR else "An order to resync"]
        unknown = "No one event is known to be the cause."
        if event := status.event_at(row.feed, lag.next_position) if lag.next_position else None:
            return [f"{unknown} The next to be delivered:", *self.links(row, event)]
        return [unknown]

    def links(self, row: BaseSubscription, event: status.Named) -> list[Link | str]:
        record = record_link(self.admin_site, row.feed, event.record_type, event.record_id)
        return list(filter(None, [event_link(row.feed, event.id), record]))

    def oldest_failed(self, request: HttpRequest, row: BaseSubscription) -> Iterable[Table]:
        pages: Any = self.admin_site.get_model_admin(FailedDelivery)
        if not (row.has_failed_deliveries and pages.has_view_permission(request)):
            return
        if (
            oldest := failed_deliveries.of(row)
            .select_related()
            .order_by("pk")[: status.MOST_LISTED]
        ):
            rows = [
                (
                    pages.its_event(it),
                    pages.record(it),
                    pages.short_error(it),
                    Link(pages.due(it), FailedDelivery, it.pk),
                )
                for it in oldest
            ]
            yield Table(
                "Oldest failed deliveries", ("Event", "Record", "Error", "Next retry"), rows
            )

    def related(self, request: HttpRequest, row: Any) -> Iterable[Table]:
        yield from self.oldest_failed(request, row)
        if skipped := [(time_of(at), *rest) for at, *rest in row.skipped]:
            yield Table("Skipped", ("Time", "By", "Event", "Error"), skipped)

    def fingerprint(self, row: Any) -> object:
        return row and (row.paused_because, row.skipped[:1], Lag(row).resync_because)

    def standing(self, row: BaseSubscription | None) -> str:
        if not row:
            return ""
        return f"Its state: {wording.state(Lag(row)).removesuffix('.')}. {super().standing(row)}"

    def what_follows(self, row: BaseSubscription) -> list[str]:
        return [
            *(wording.resync(Lag(row)) or ["It goes on from where it stopped."]),
            "In a copy of the database, the copy's events are delivered as if they were real.",
        ]

    def what_is_skipped(self, row: BaseSubscription) -> list[Part]:
        error = f"The last error: {wording.last_error(row)}"
        if event := status.failing_event(row):
            how = "This event is tried once more, now. If it fails, it is never delivered."
            record = record_link(self.admin_site, row.feed, event.record_type, event.record_id)
            named = [(event_link(row.feed, event.id), record)]
            return [how, error, Table("What is skipped", ("Event", "Record"), named)]
        how = (
            "The events of the batch are tried one at a time, now. Those before the first that"
            " fails are delivered, and that one never is."
        )
        return [how, error, *self.failing_event(row)]

    def what_restarts(self, row: BaseSubscription, **fields: Any) -> list[str]:
        if row.kind == MIRROR:
            return ["A mirror restarts from the snapshot. Its copy stays until the new is whole."]
        has_order = row.kind == FUNCTION and "snapshot" in actions.starts_of(row)
        return [
            "From now, the events that it has yet to get are lost to it. Otherwise it gets events"
            " that it has had again." + " An order to resync comes before the snapshot." * has_order
        ]

    @Verb("Pause", when=lambda row: not row.paused_because)
    def pause(self, request: HttpRequest, row: BaseSubscription) -> Done:
        """Nothing more is delivered after the batch that is under way. It keeps its place.

        If the feed's retention ends that place meanwhile, it will resync in place
        of getting the events that it missed.
        """
        actions.pause(row, f"{request.user.get_username()} paused it.")
        return Done(f"Paused the {row.kind} {row}.")

    @Verb("Resume", when=_can_resume, preview=what_follows)
    def resume(self, request: HttpRequest, row: BaseSubscription) -> Done:
        """It is due again at once."""
        resync = wording.resync(Lag(row))
        actions.resume(row)
        return outcome(f"Resumed the {row.kind} {row}.", *resync)

    @Verb(
        "Skip",
        when=_can_skip,
        preview=what_is_skipped,
        atomic=False,
        fingerprint=lambda row: row.failure,
    )
    def skip(self, request: HttpRequest, row: BaseSubscription) -> Done:
        """It goes past what fails, and its page records that."""
        if not (skipped := foreground.skip(row, request.user.get_username())):
            return Done(f"Nothing was skipped, since nothing failed for {row} now.", is_good=False)
        return Done(f"Skipped {', '.join(skipped)} for the {row.kind} {row}.")

    @Verb(
        "Restart",
        when=lambda row: not row.obstacle,
        form=RestartForm,
        preview=what_restarts,
        atomic=False,
    )
    def restart(self, request: HttpRequest, row: BaseSubscription, start: str) -> Done:
        """It loses its place in the feed, and begins anew. If it is paused, it stays so."""
        actions.restart(row, start)
        return outcome(f"Restarted the {row.kind} {row} from {STARTS[start].lower()}.")
