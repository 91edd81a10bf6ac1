from collections.abc import Sequence
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Model, Q
from django.http import HttpRequest

from changes.admin.markup import Link, Table, moment
from changes.admin.search_terms import Term
from changes.admin.subscription_text import MOST_IN_LISTS, MOST_LISTED
from changes.admin.verb_declaration import Done, Live, Part, Verb
from changes.admin.verbs import VerbAdmin
from changes.feeds import registry
from changes.models import Epoch
from changes.recovery import epochs
from changes.subscriptions import status
from changes.subscriptions.lag import lags_of


class RotationForm(forms.Form):
    feed = forms.ChoiceField(
        required=False, choices=lambda: [("", "Every feed"), *((name, name) for name in registry)]
    )
    reason = forms.CharField(
        max_length=1000, help_text="Kept in the history. Clients never see it."
    )


@admin.register(Epoch)
class EpochAdmin(VerbAdmin):
    list_display = fields = ("token", "covers", "started_at", "started_by", "reason")
    search_fields = ("started_by", "reason")
    search_help_text = "An epoch, or part of a name or reason."

    def whole_matches(self, term: Term) -> list[Q]:
        return [Q(token__in=term.pieces)]

    @admin.display(description="feed")
    def covers(self, epoch: Epoch) -> str:
        return epoch.feed or "all"

    def lock(self, records: Sequence[Model]) -> None:
        epochs.lock_heads()

    def fingerprint(self, record: Any) -> object:
        return Epoch.objects.latest().token

    def standing(self, record: Any) -> str:
        last = Epoch.objects.latest()
        whose = f"{last.started_by} started an epoch of {last.feed or 'every feed'}"
        return f"At {moment(last.started_at)}, {whose}: “{last.reason}”"

    def what_each_gets(self, feed: str = "", **fields: Any) -> list[Part]:
        if not (rows := status.of_feeds(feed)):
            return []
        # By id, since a webhook's URL is only for those who may view webhooks.
        outcomes = [
            (
                Link(str(it.row), type(it.row), it.row.pk),
                it.row.feed,
                Live(status.after_a_new_epoch(it)),
            )
            for it in lags_of(rows[:MOST_LISTED], MOST_IN_LISTS)
        ]
        rest = "Each further webhook gets the events that it is behind by, then an order to resync."
        title = "What each subscription gets, if its feed is chosen"
        headings = ("Subscription", "Feed", "What it gets")
        return [Table(title, headings, outcomes), rest * bool(rows[MOST_LISTED:])]

    @Verb("Rotate epoch", form=RotationForm, permissions="rotate_epoch", preview=what_each_gets)
    def rotate(self, request: HttpRequest, feed: str, reason: str) -> Done:
        """Every cursor of the chosen feeds will get 410 cursor_expired, with instructions to
        resync. Clients that are waiting get it at once.

        The events stay, and any key of the epoch that ends is retired. It cannot be undone.
        """
        epoch = epochs.rotate(by=request.user.get_username(), reason=reason, feed=feed)
        which = f"the feed {feed}" if feed else "every feed"
        return Done(f"Rotated the epoch of {which}. It is now {epoch.token}.", epoch)
