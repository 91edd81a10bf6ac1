"""A webhook's secrets. A replaced secret goes on signing for a day."""

import base64
import secrets
from typing import Any

from changes.errors import Refusal
from changes.utils.times import DAY, format_time, time_of
from changes.webhooks.models import Webhook

OVERLAP = DAY
# Each old secret adds a signature to one header, and receivers limit a header's size.
MOST_OLD_SECRETS = 20


def new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def secrets_at(webhook: Webhook, now: int) -> list[str]:
    """The secrets that sign a message at `now`, newest first."""
    return [webhook.secret, *(secret for secret, _ in _old_secrets(webhook, now))]


def old_secret_ends(webhook: Webhook, now: int) -> list[int]:
    """When each old secret that still signs will stop, latest first."""
    return [rolled_at + OVERLAP for _, rolled_at in _old_secrets(webhook, now)]


def check_rollable(webhook: Webhook, now: int) -> None:
    if len(old := _old_secrets(webhook, now)) >= MOST_OLD_SECRETS:
        first_end = format_time(time_of(min(old_secret_ends(webhook, now))))
        raise Refusal(
            f"{len(old)} old secrets of {webhook} still sign, which is the most that can. "
            f"Roll it again after {first_end}."
        )


def rolled(webhook: Webhook, now: int) -> dict[str, Any]:
    """The values of the webhook's secret fields after a roll."""
    check_rollable(webhook, now)
    return {
        "secret": new_secret(),
        "old_secret": webhook.secret,
        "rolled_at": now,
        "older_secrets": _old_secrets(webhook, now),
    }


def _old_secrets(webhook: Webhook, now: int) -> list[tuple[str, int]]:
    stored = [(webhook.old_secret, webhook.rolled_at), *webhook.older_secrets]
    return [(secret, at) for secret, at in stored if secret and now - at < OVERLAP]
