from collections.abc import Iterable

from django import forms
from django.contrib import admin
from django.http import HttpRequest

from changes.admin.declaring import Done, Verb
from changes.admin.markup import Table, counted, short
from changes.admin.verbs import VerbAdmin
from changes.feeds import registry
from changes.utils.times import time_of
from changes.webhooks import actions, status
from changes.webhooks.models import Webhook

SECRET = "Signing secret"


class WebhookForm(forms.Form):
    feed = forms.ChoiceField(choices=lambda: [(name, name) for name in registry])
    url = forms.CharField(label="URL", help_text="https, at a public address.")
    scope = forms.CharField(required=False, help_text="NAME=VALUE, for part of the feed.")
    from_start = forms.BooleanField(required=False, label="Also send the events so far")


@admin.register(Webhook)
class WebhookAdmin(VerbAdmin):
    list_display = ("receiver", "feed", "part", "condition", "lag", "error")
    search_fields = ("url", "feed")
    search_help_text = "An id, or part of a URL or feed."
    fields = ("id", "url", "feed", "part", "condition", "lag", "last_error")

    @admin.display(description="URL")
    def receiver(self, webhook: Webhook) -> str:
        return short(webhook.url)

    @admin.display(description="scope")
    def part(self, webhook: Webhook) -> str:
        return f"{webhook.scope}={webhook.scope_value}" if webhook.scope else "The whole feed"

    @admin.display(description="state")
    def condition(self, webhook: Webhook) -> str:
        if webhook.state == "no feed":
            return "Nothing is sent, since its feed is no longer declared."
        if webhook.state == "failing":
            return f"Failing. The next try is at {time_of(webhook.retry_at):%H:%M:%S} UTC."
        return f"Paused: {webhook.paused_because}" if webhook.paused_because else "Active"

    def lag(self, webhook: Webhook) -> str:
        events, seconds = status.lag(webhook)
        owed = "An order to resync" if webhook.owed else "None"
        return f"{counted(events, 'event')}, for {seconds:,.0f} s" if events else owed

    @admin.display(description="present error")
    def error(self, webhook: Webhook) -> str:
        return webhook.last_error if webhook.failures else "-"

    def related(self, request: HttpRequest, webhook: Webhook) -> Iterable[Table]:
        rows = [(time_of(at), *rest, f"{took} ms") for at, *rest, took in webhook.attempts]
        yield Table("Recent attempts", ("Time", "Type", "Outcome", "Took"), rows)

    def caption(self, webhook: Webhook) -> str:
        return webhook.url

    def fingerprint(self, webhook: Webhook | None) -> object:
        return webhook and (webhook.rolled_at, webhook.paused_because)

    def standing(self, webhook: Webhook | None) -> str:
        return (
            f"Its state: {self.condition(webhook).removesuffix('.')}. {super().standing(webhook)}"
            if webhook
            else ""
        )

    @Verb("Add webhook", form=WebhookForm, permissions="add_webhook", atomic=False)
    def create(
        self, request: HttpRequest, feed: str, url: str, scope: str, from_start: bool
    ) -> Done:
        """The URL gets every event of the feed or scope, whoever else may read it.

        The next page shows the secret that signs them, once.
        """
        webhook = actions.add(feed, url, scope=scope, from_start=from_start)
        return Done(f"Added the webhook {webhook}.", webhook, (SECRET, webhook.secret))

    @Verb("Pause", when=lambda webhook: not webhook.paused_because)
    def pause(self, request: HttpRequest, webhook: Webhook) -> Done:
        """Nothing more is sent. The webhook keeps its place in the feed."""
        actions.pause(webhook.pk, f"{request.user.get_username()} paused it.")
        return Done(f"Paused the webhook {webhook}.")

    @Verb("Resume", when=lambda webhook: webhook.state in ("paused", "failing"))
    def resume(self, request: HttpRequest, webhook: Webhook) -> Done:
        """Sending goes on at once, from where it stopped.

        In a copy of the database, the receiver then gets the copy's events as if they were real.
        """
        actions.resume(webhook.pk)
        return Done(f"Resumed the webhook {webhook}.")

    @Verb("Roll secret", when=lambda webhook: True)
    def roll_secret(self, request: HttpRequest, webhook: Webhook) -> Done:
        """The next page shows a new secret, once. For a day, the present one signs too."""
        secret = actions.roll_secret(webhook.pk).secret
        return Done(f"Rolled the secret of the webhook {webhook}.", secret=(SECRET, secret))

    @Verb("Remove", when=lambda webhook: True)
    def remove(self, request: HttpRequest, webhook: Webhook) -> Done:
        """Nothing more is sent, and its place and secret are deleted. It cannot be undone."""
        actions.remove(webhook.pk)
        return Done(f"Removed the webhook {webhook}.")
