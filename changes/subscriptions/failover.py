"""Subscriptions go on after a restore or failover that this host saw, and pause in a copy."""

import logging
import time

from changes.recovery import identity
from changes.subscriptions.leases import Table
from changes.subscriptions.models import COPIED, tables
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)


class Adopter:
    """Gives subscriptions the present identity if the state shows it replaced theirs."""

    def __init__(self) -> None:
        self.succession, self.next_look = identity.Succession(), 0.0
        self.tables = [table for table in tables() if table.is_in_use()]
        # The tables that had a row at the last look.
        self.filled: list[Table] = []
        # Whether it is too soon to say that some subscriptions belong to another database.
        self.is_undecided = False

    def check(self) -> list[Table]:
        """Update replaced identities, and return the tables that have rows.

        If all are empty, this costs one query for each table and touches no file.
        """
        if time.monotonic() < self.next_look:
            return self.filled
        found = {it: set(it.objects.values_list("identity", flat=True)) for it in self.tables}
        self.filled = [table for table in self.tables if found[table]]
        if not (stored := set[str]().union(*found.values())):
            return []
        self.next_look = time.monotonic() + identity.LOOK_SECONDS
        accepted = identity.accepted()
        if replaced := self.succession.look(accepted, stored):
            for table in tables():
                table.objects.filter(identity__in=replaced).update(identity=accepted[0])
        has_strangers = bool(stored.difference(accepted, replaced))
        self.is_undecided = has_strangers and self.succession.is_waiting
        if has_strangers and not self.is_undecided:
            _warn(self.filled)
        return self.filled


@once_a_minute
def _warn(filled: list[Table]) -> None:
    accepted = identity.accepted()
    rows = [row for it in filled for row in it.objects.filter(paused="")]
    if names := [row.pk for row in rows if row.identity not in accepted]:
        logger.warning("Nothing is sent for %s. %s", ", ".join(names), COPIED)
