"""The webhook take-backs that survive a restore: removal, pausing and replacing the secret."""

from django.db.models import Q

from changes.recovery.takebacks import Kind
from changes.subscriptions.actions import keep_pauses_through_restores, pause
from changes.webhooks import actions
from changes.webhooks.models import SECRET_FIELDS, Webhook


def _replace_secret(webhook: Webhook, before: Webhook | None) -> None:
    stored = Webhook.objects.filter(pk=webhook.pk)
    if before:
        stored.update(**{name: getattr(before, name) for name in SECRET_FIELDS})
    else:
        stored.update(secret="", old_secret="", older_secrets=[])
        pause(webhook, "A restore brought back a secret that had been replaced.")


Kind(
    actions.REMOVAL,
    "removal",
    Webhook,
    "id",
    exposed=Q(),
    # A removal leaves no row to match, so only its `TakeBack` records it.
    taken=Q(pk__in=()),
    repeat=lambda webhook, before: actions.remove(webhook.pk),
)
keep_pauses_through_restores(Webhook)
Kind(
    actions.NEW_SECRET,
    "change of the secret",
    Webhook,
    "id",
    exposed=Q(),
    taken=~Q(secret=""),
    field="secret",
    repeat=_replace_secret,
    is_local=True,
)
