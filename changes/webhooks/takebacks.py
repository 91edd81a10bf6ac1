"""What a restore must not give back to a receiver."""

from django.db.models import Q

from changes.recovery.takebacks import Kind
from changes.webhooks import actions
from changes.webhooks.models import SECRET_FIELDS, Webhook


def _replace_secret(webhook: Webhook, before: Webhook | None) -> None:
    stored = Webhook.objects.filter(pk=webhook.pk)
    if before:
        stored.update(**{name: getattr(before, name) for name in SECRET_FIELDS})
    else:
        stored.update(secret="", old_secret="", older_secrets=[])
        actions.pause(webhook.pk, "A restore brought back a secret that had been replaced.")


Kind(
    actions.REMOVAL,
    "removal",
    Webhook,
    "id",
    exposed=Q(),
    # It leaves no row, so only its entry tells of it.
    taken=Q(pk__in=()),
    repeat=lambda webhook, before: actions.remove(webhook.pk),
)
Kind(
    actions.PAUSE,
    "pause",
    Webhook,
    "id",
    exposed=Q(paused=""),
    taken=~Q(paused=""),
    repeat=lambda webhook, before: actions.pause(
        webhook.pk, before.paused if before else "It had been paused before a restore."
    ),
)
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
