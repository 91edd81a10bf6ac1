"""The page and the verbs that every kind of subscription has."""

from collections.abc import Iterable
from typing import Any, ClassVar

from django import forms
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import Truncator

from changes.admin import subscription_text as wording
from changes.admin.event_records import event_link, record_link
from changes.admin.lists import Rows
from changes.admin.markup import Link, Table
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Verb
from changes.admin.verbs import VerbAdmin
from changes.errors import Refusal
from changes.subscriptions import actions, foreground, status
from changes.subscriptions.declarations import MIRROR
from changes.subscriptions.lag import Lag
from changes.subscriptions.models import BaseSubscription, with_identities
from changes.utils.times import time_of

STARTS = {
    "now": "Now",
    "start": "The oldest event that is kept",
    "snapshot": "The snapshot",
}


class RestartForm(forms.Form):
    start = forms.ChoiceField(label="From", choices=[("", "Choose one"), *STARTS.items()])


def _can_skip(row: BaseSubscription) -> bool:
    # Failed deliveries have pages of their own.
    if row.has_failed_deliveries:
        return False
    try:
        foreground.check_skippable(row)
    except Refusal:
        return False
    return True


class SubscriptionPages(VerbAdmin):
    fields: ClassVar[Any] = ("feed", "part", "condition", "lag", "dated_error", "failing")

    def rows(self, request: HttpRequest, records: QuerySet[Any], older: Q, term: Term) -> Rows:
        rows = super().rows(request, records, older, term)
        with_identities(rows.found)
        return rows

    @admin.display(description="scope")
    def part(self, row: BaseSubscription) -> str:
        return f"{row.scope}={row.scope_value}" if row.scope else "The whole feed"

    @admin.display(description="state")
    def condition(self, row: BaseSubscription) -> str:
        return wording.state(row)

    @admin.display(description="lag")
    def behind(self, row: BaseSubscription) -> str:
        return wording.behind(Lag(row))

    def lag(self, row: BaseSubscription) -> list[str]:
        return wording.lag(Lag(row))

    @admin.display(description="present error")
    def error(self, row: BaseSubscription) -> str:
        return Truncator(wording.last_error(row)).chars(200) if row.failures else "-"

    @admin.display(description="last error")
    def dated_error(self, row: BaseSubscription) -> str:
        return wording.last_error(row)

    @admin.display(description="what fails")
    def failing(self, row: BaseSubscription) -> list[Link | str]:
        if not (event := status.failing_event(row)):
            return list(filter(None, [wording.failed(row)]))
        record = record_link(self.admin_site, row.feed, event.record_type, event.record_id)
        return [event_link(row.feed, event.id), record]

    def related(self, request: HttpRequest, row: Any) -> Iterable[Table]:
        if skipped := [(time_of(at), *rest) for at, *rest in row.skipped]:
            yield Table("Skipped", ("Time", "By", "Event", "Error"), skipped)

    def fingerprint(self, row: Any) -> object:
        return row and (row.paused_because, row.skipped[:1], Lag(row).resync_because)

    def standing(self, row: BaseSubscription | None) -> str:
        if not row:
            return ""
        return f"Its state: {self.condition(row).removesuffix('.')}. {super().standing(row)}"

    def what_follows(self, row: BaseSubscription) -> list[str]:
        return [
            *(wording.resync(Lag(row)) or ["It goes on from where it stopped."]),
            "In a copy of the database, the copy's events are delivered as if they were real.",
        ]

    def what_is_skipped(self, row: BaseSubscription) -> list[str]:
        how = (
            "The events of the batch are tried one at a time, now. Those before the first that"
            " fails are delivered, and that one never is."
        )
        return [how, f"The last error: {wording.last_error(row)}"]

    def what_restarts(self, row: BaseSubscription, **fields: Any) -> list[str]:
        if row.kind == MIRROR:
            return ["A mirror restarts from the snapshot. Its copy stays until the new is whole."]
        return [
            "From now, the events that it has yet to get are lost to it. Otherwise it gets events"
            " that it has had again. Only a function's snapshot has an order to resync before it."
        ]

    @Verb("Pause", when=lambda row: not row.paused_because)
    def pause(self, request: HttpRequest, row: BaseSubscription) -> Done:
        """Nothing more is delivered after the batch that is under way. It keeps its place.

        If the feed's retention ends that place meanwhile, it will resync in place
        of getting the events that it missed.
        """
        actions.pause(row, f"{request.user.get_username()} paused it.")
        return Done(f"Paused the {row.kind} {row}.")

    @Verb("Resume", when=lambda row: row.state in ("paused", "failing"), preview=what_follows)
    def resume(self, request: HttpRequest, row: BaseSubscription) -> Done:
        """It runs again at once."""
        resync = wording.resync(Lag(row))
        actions.resume(row)
        return Done(" ".join([f"Resumed the {row.kind} {row}.", *resync]), is_good=not resync)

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
        return Done(f"Restarted the {row.kind} {row} from {STARTS[start].lower()}.")
