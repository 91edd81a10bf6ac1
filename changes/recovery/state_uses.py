"""Records which states are in use, since one state cannot vouch for what was noted in another."""

import time

from changes.backends import backend
from changes.models import StateUse
from changes.utils import sql
from changes.utils.times import DAY, SECOND

RENEW_SECONDS = 10
# A state that was seen this long before the newest is no longer in use.
ENDED = 60 * SECOND

# This process's last token, and when it is due again by the monotonic clock.
_recorded = ("", 0.0)


def record(token: str) -> None:
    global _recorded
    if token == _recorded[0] and time.monotonic() < _recorded[1]:
        return
    with backend.transactions.short(sql.IDLE_SECONDS):
        StateUse.objects.bulk_create(
            [StateUse(token, now := sql.clock())],
            update_conflicts=True,
            update_fields=["seen_at"],
            unique_fields=["token"],
        )
        if token != _recorded[0]:
            StateUse.objects.filter(seen_at__lt=now - DAY).delete()
    _recorded = (token, time.monotonic() + RENEW_SECONDS)


def has_others(token: str) -> bool:
    """Whether another was in use when the database's history was last written."""
    uses = dict(StateUse.objects.values_list("token", "seen_at"))
    return any(at > max(uses.values()) - ENDED for other, at in uses.items() if other != token)
