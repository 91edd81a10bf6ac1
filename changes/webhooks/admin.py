import json
from collections.abc import Iterable
from typing import Any, cast

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.utils.functional import lazy

from changes.admin import subscription_text as wording
from changes.admin.markup import Table, short, warning
from changes.admin.subscription_pages import STARTS, SubscriptionPages
from changes.admin.verb_declaration import Done, Verb, unless_refused
from changes.feeds import registry
from changes.subscriptions.declarations import LARGEST_BATCH
from changes.utils import sql
from changes.utils.text import many
from changes.utils.times import time_of
from changes.webhooks import actions, signatures
from changes.webhooks.models import Webhook

SECRET = "Signing secret"


def _scope_help() -> str:
    rules = [actions.scope_rule(feed) for feed in registry.values() if feed.scopes]
    return " ".join(["For part of the feed.", *rules])


class WebhookForm(forms.Form):
    feed = forms.ChoiceField(choices=lambda: [(name, name) for name in registry])
    url = forms.CharField(label="URL", help_text="https, at a public address.")
    scope = forms.CharField(required=False, help_text=lazy(_scope_help, str)())
    start = forms.ChoiceField(
        label="From",
        choices=STARTS.items(),
        required=False,
        help_text="From the snapshot, it also gets the snapshot after each order to resync.",
    )
    batch = forms.IntegerField(
        required=False,
        min_value=1,
        max_value=LARGEST_BATCH,
        help_text="The most events in one feed.batch message. Leave it empty to send them singly.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Offer only what some feed has. admin.js then hides what the chosen feed lacks."""
        super().__init__(*args, **kwargs)
        scoped = [name for name, feed in registry.items() if feed.scopes]
        whole = [name for name, feed in registry.items() if feed.snapshot]
        starts = {it: label for it, label in STARTS.items() if whole or it != "snapshot"}
        if whole and len(whole) < len(registry):
            starts["snapshot"] += f" (only {short(', '.join(whole))})"
        start = cast(forms.ChoiceField, self.fields["start"])
        start.choices, start.help_text = list(starts.items()), start.help_text if whole else ""
        offers = {"#id_scope": scoped, "#id_start [value=snapshot]": whole}
        self.fields["feed"].widget.attrs["data-offers"] = json.dumps(offers)
        if not scoped:
            del self.fields["scope"]


@admin.register(Webhook)
class WebhookAdmin(SubscriptionPages):
    list_display = ("receiver", "condition", "behind", "error", "feed", "part")
    search_fields = ("url", "feed")
    search_help_text = "An id, or part of a URL or feed."
    fields = ("id", "url", *SubscriptionPages.fields, "messages", "old_secrets")

    @admin.display(description="URL")
    def receiver(self, webhook: Webhook) -> str:
        return short(webhook.url)

    def messages(self, webhook: Webhook) -> list[str]:
        size = f"Up to {many(webhook.batch, 'event')} each." if webhook.batch else "One event each."
        return [size, *["The snapshot follows each order to resync."] * webhook.wants_snapshot]

    def old_secrets(self, webhook: Webhook) -> list[str]:
        if not webhook.secret:
            return [warning("A restore has lost its secret. Roll the secret, and then resume it.")]
        ends = signatures.old_secret_ends(webhook, sql.clock())
        return [f"One signs until {wording.moment_of(end)}." for end in ends]

    def related(self, request: HttpRequest, webhook: Webhook) -> Iterable[Table]:
        rows = [(time_of(at), *rest, f"{took} ms") for at, *rest, took in webhook.attempts]
        yield Table("Recent attempts", ("Time", "Type", "Outcome", "Took"), rows)
        yield from super().related(request, webhook)

    def allowed(self, request: HttpRequest) -> dict[str, Verb]:
        verbs = super().allowed(request).items()
        return {name: verb for name, verb in verbs if registry or name != "create"}

    def caption(self, webhook: Webhook) -> str:
        return webhook.url

    def fingerprint(self, webhook: Webhook | None) -> object:
        return webhook and (webhook.rolled_at, super().fingerprint(webhook))

    @Verb("Add webhook", form=WebhookForm, permissions="add_webhook", atomic=False)
    def create(self, request: HttpRequest, feed: str, url: str, start: str, **options: Any) -> Done:
        """The URL gets every event of the feed or scope, whoever else may read it.

        The next page shows the secret that signs them, once.
        """
        webhook = actions.add(feed, url, start=start or "now", **options)
        return Done(f"Added the webhook {webhook}.", webhook, (SECRET, webhook.secret))

    @Verb("Roll secret", when=unless_refused(lambda it: signatures.check_rollable(it, sql.clock())))
    def roll_secret(self, request: HttpRequest, webhook: Webhook) -> Done:
        """The next page shows a new secret, once.

        For a day, the present one signs too. Each earlier one signs until its own day is over.
        """
        secret = actions.roll_secret(webhook.pk).secret
        return Done(f"Rolled the secret of the webhook {webhook}.", secret=(SECRET, secret))

    @Verb("Remove", when=lambda webhook: True)
    def remove(self, request: HttpRequest, webhook: Webhook) -> Done:
        """Nothing more is sent, and its place and secret are deleted. It cannot be undone."""
        actions.remove(webhook.pk)
        return Done(f"Removed the webhook {webhook}.")
