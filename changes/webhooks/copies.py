"""Webhooks go on after a restore or failover that this host saw, and stay paused in a copy."""

import logging
import time

from changes.recovery import identity
from changes.utils.rarely import rarely
from changes.webhooks.models import COPIED, Webhook

logger = logging.getLogger(__name__)


class Adopter:
    """Gives webhooks the present identity when the state folder shows that it replaced theirs."""

    def __init__(self) -> None:
        self.succession, self.next_look = identity.Succession(), 0.0

    def check(self) -> bool:
        """Returns False if there is no webhook, which takes one query and no file."""
        if time.monotonic() < self.next_look:
            return True
        if not (stored := set(Webhook.objects.values_list("identity", flat=True).distinct())):
            return False
        self.next_look = time.monotonic() + identity.LOOK_SECONDS
        accepted = identity.accepted()
        if replaced := self.succession.look(accepted, stored):
            Webhook.objects.filter(identity__in=replaced).update(identity=accepted[0])
        if stored.difference(accepted, replaced) and not self.succession.is_waiting:
            _warn()
        return True


@rarely
def _warn() -> None:
    if ids := Webhook.objects.filter(paused="").exclude(identity__in=identity.accepted()):
        logger.warning("Nothing is sent for %s. %s", ", ".join(map(str, ids)), COPIED)
