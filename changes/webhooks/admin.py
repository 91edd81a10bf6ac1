from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils.functional import lazy

from changes.admin.declaring import Done, Verb
from changes.admin.markup import Link, Table, many, short
from changes.admin.verbs import VerbAdmin
from changes.feeds import registry
from changes.recovery import identity
from changes.utils.times import time_of
from changes.webhooks import actions, wording
from changes.webhooks.lag import lag_of, why_resync
from changes.webhooks.models import Webhook

SECRET = "Signing secret"
MOST_ON_STATUS_PAGE = 10


def _scope_help() -> str:
    rules = map(actions.scope_rule, registry.values())
    return " ".join(["For part of the feed.", *rules])


class WebhookForm(forms.Form):
    feed = forms.ChoiceField(choices=lambda: [(name, name) for name in registry])
    url = forms.CharField(label="URL", help_text="https, at a public address.")
    scope = forms.CharField(required=False, help_text=lazy(_scope_help, str)())
    from_start = forms.BooleanField(required=False, label="Also send the events so far")


@admin.register(Webhook)
class WebhookAdmin(VerbAdmin):
    list_display = ("receiver", "feed", "part", "condition", "lag", "error")
    search_fields = ("url", "feed")
    search_help_text = "An id, or part of a URL or feed."
    fields = (
        "id",
        "url",
        "feed",
        "part",
        "condition",
        "lag_explained",
        "dated_error",
        "old_secrets",
    )

    @admin.display(description="URL")
    def receiver(self, webhook: Webhook) -> str:
        return short(webhook.url)

    @admin.display(description="scope")
    def part(self, webhook: Webhook) -> str:
        return f"{webhook.scope}={webhook.scope_value}" if webhook.scope else "The whole feed"

    @admin.display(description="state")
    def condition(self, webhook: Webhook) -> str:
        return wording.state(webhook)

    def lag(self, webhook: Webhook) -> str:
        return wording.lag(lag_of(webhook))

    @admin.display(description="lag")
    def lag_explained(self, webhook: Webhook) -> list[str]:
        lag = lag_of(webhook)
        return wording.resync(lag) or [wording.lag(lag)]

    @admin.display(description="present error")
    def error(self, webhook: Webhook) -> str:
        return wording.last_error(webhook) if webhook.failures else "-"

    @admin.display(description="last error")
    def dated_error(self, webhook: Webhook) -> str:
        return wording.last_error(webhook)

    def old_secrets(self, webhook: Webhook) -> list[str]:
        return wording.old_secrets(webhook)

    def related(self, request: HttpRequest, webhook: Webhook) -> Iterable[Table]:
        rows = [(time_of(at), *rest, f"{took} ms") for at, *rest, took in webhook.attempts]
        yield Table("Recent attempts", ("Time", "Type", "Outcome", "Took"), rows)

    def caption(self, webhook: Webhook) -> str:
        return webhook.url

    def fingerprint(self, webhook: Webhook | None) -> object:
        if not webhook:
            return None
        return webhook.rolled_at, webhook.paused_because, why_resync(webhook)

    def standing(self, webhook: Webhook | None) -> str:
        return (
            f"Its state: {self.condition(webhook).removesuffix('.')}. {super().standing(webhook)}"
            if webhook
            else ""
        )

    def what_is_sent(self, webhook: Webhook) -> list[str]:
        return [
            *(wording.resync(lag_of(webhook)) or ["It goes on from where it stopped."]),
            "In a copy of the database, the receiver gets the copy's events as if they were real.",
        ]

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
        """Nothing more is sent. The webhook keeps its place in the feed.

        If a new epoch or the feed's retention ends that place meanwhile, the receiver will get an
        order to resync in place of the events that it missed.
        """
        actions.pause(webhook.pk, f"{request.user.get_username()} paused it.")
        return Done(f"Paused the webhook {webhook}.")

    @Verb(
        "Resume", when=lambda webhook: webhook.state in ("paused", "failing"), preview=what_is_sent
    )
    def resume(self, request: HttpRequest, webhook: Webhook) -> Done:
        """Sending starts again at once."""
        resync = wording.resync(lag_of(webhook))
        actions.resume(webhook.pk)
        return Done(" ".join([f"Resumed the webhook {webhook}.", *resync]), is_good=not resync)

    @Verb("Roll secret", when=lambda webhook: True)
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


def status_section(request: HttpRequest) -> str:
    """The webhooks that are not active, with those that have failed first."""
    pages: Any = admin.site.get_model_admin(Webhook)
    if not pages.has_view_permission(request):
        return ""
    troubled = Webhook.objects.exclude(
        failures=0, paused="", identity__in=identity.accepted(), feed__in=list(registry)
    )
    # No lag, since each one's count may read 10,000 rows.
    rows = [
        (Link(short(it.url), Webhook, it.pk), wording.outlook(it), pages.error(it))
        for it in troubled.order_by("-failures", "pk")[:MOST_ON_STATUS_PAGE]
    ]
    if not rows:
        return ""
    table = Table(
        f"{many(troubled.count(), 'webhook')} failing or stopped",
        ("URL", "State", "Present error"),
        rows,
        Link("All webhooks", Webhook),
    )
    return render_to_string("admin/changes/tables.html", {"tables": [pages.shown(request, table)]})
