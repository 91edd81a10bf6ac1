from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string
from django.utils.text import Truncator

from changes.admin.verbs import VerbAdmin, verb
from changes.feeds import registry
from changes.log.status import MOST_COUNTED
from changes.utils.times import time_of
from changes.webhooks import actions, status
from changes.webhooks.models import Webhook


class WebhookForm(forms.Form):
    feed = forms.ChoiceField(choices=lambda: [(name, name) for name in registry])
    url = forms.CharField(label="URL", help_text="https, at a public address.")
    scope = forms.CharField(required=False, help_text="NAME=VALUE, for part of the feed.")
    from_start = forms.BooleanField(required=False, label="Also send the events so far")


@admin.register(Webhook)
class WebhookAdmin(VerbAdmin):
    list_display = ("receiver", "feed", "part", "standing", "lag", "error")
    search_fields = ("id", "url", "feed")
    search_help_text = "A whole id, URL or feed."
    fields = ("id", "url", "feed", "part", "standing", "lag", "last_error", "recent_attempts")

    @admin.display(description="URL")
    def receiver(self, webhook: Webhook) -> str:
        return Truncator(webhook.url).chars(80)

    @admin.display(description="scope")
    def part(self, webhook: Webhook) -> str:
        return f"{webhook.scope}={webhook.scope_value}" if webhook.scope else "The whole feed"

    @admin.display(description="state")
    def standing(self, webhook: Webhook) -> str:
        if webhook.state == "no feed":
            return "Nothing is sent, since its feed is no longer declared."
        if webhook.state == "failing":
            return f"Failing. The next try is at {time_of(webhook.retry_at):%H:%M:%S} UTC."
        return f"Paused: {webhook.paused}" if webhook.paused else "Active"

    def lag(self, webhook: Webhook) -> str:
        events, seconds = status.lag(webhook)
        many = f"{events:,}{' or more' * (events == MOST_COUNTED)} event{'s' * (events > 1)}"
        owed = "An order to resync" if webhook.owed else "None"
        return f"{many}, for {seconds:,.0f} s" if events else owed

    @admin.display(description="present error")
    def error(self, webhook: Webhook) -> str:
        return webhook.last_error if webhook.failures else "-"

    def recent_attempts(self, webhook: Webhook) -> str:
        attempts = [(time_of(at), *rest) for at, *rest in webhook.attempts]
        return render_to_string("admin/changes/attempts.html", {"attempts": attempts})

    def caption(self, webhook: Webhook) -> str:
        return webhook.url

    @verb("Add webhook", form=WebhookForm, permission="add_webhook")
    def create(
        self, request: HttpRequest, feed: str, url: str, scope: str, from_start: bool
    ) -> HttpResponse:
        """The URL gets every event of the feed or scope, whoever else may read it.

        The next page shows the secret that signs them, once.
        """
        webhook = actions.add(feed, url, scope=scope, from_start=from_start)
        self.log_addition(request, webhook, "Add webhook")
        return self.show_secret(request, "Signing secret", webhook, webhook.secret)

    @verb("Pause", when=lambda webhook: not webhook.paused)
    def pause(self, request: HttpRequest, webhook: Webhook) -> None:
        """Nothing more is sent. The webhook keeps its place in the feed."""
        actions.pause(webhook.pk, f"{request.user.get_username()} paused it.")

    @verb("Resume", when=lambda webhook: webhook.state in ("paused", "failing"))
    def resume(self, request: HttpRequest, webhook: Webhook) -> None:
        """Sending goes on at once, from where it stopped."""
        actions.resume(webhook.pk)

    @verb("Roll secret", when=lambda webhook: True)
    def roll_secret(self, request: HttpRequest, webhook: Webhook) -> HttpResponse:
        """The next page shows a new secret, once. For a day, the present one signs too."""
        secret = actions.roll_secret(webhook.pk).secret
        return self.show_secret(request, "Signing secret", webhook, secret)

    @verb("Remove", when=lambda webhook: True)
    def remove(self, request: HttpRequest, webhook: Webhook) -> HttpResponse:
        """Nothing more is sent, and its place and secret are deleted. It cannot be undone."""
        actions.remove(webhook.pk)
        self.message_user(request, f"Removed the webhook for {webhook.url}.", "success")
        return redirect(f"admin:{self.route('changelist')}")
