"""Gives work to one process at a time, until it is done or the claim has expired.

Durations are in microseconds. A claim can expire while its process is still at work, so whatever
stores the result must check for itself that no other process has done so.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from django.db import Error, connection
from django.db.models import BooleanField, Q, QuerySet
from django.db.models.expressions import RawSQL

from changes.backends import backend
from changes.models import Claim, new_token

# How long a renewal or a release waits for the database.
PATIENCE_SECONDS = 1.0


def held(duration: int) -> str:
    """SQL for a `Claimable` row. A time too far ahead shows that the clock was set back."""
    return f"holder != '' AND abs(held_at - {backend.dialect.CLOCK}) <= {duration:d}"


def is_held(duration: int) -> Q:
    return Q(RawSQL(held(duration), (), output_field=BooleanField()))


def take(rows: QuerySet[Any], duration: int) -> str | None:
    """The new holder of these `Claimable` rows, unless all are held."""
    holder = new_token()
    return holder if rows.exclude(is_held(duration)).update(holder=holder, held_at=_now()) else None


class NamedClaim(NamedTuple):
    name: str
    # Empty inside a transaction, where nothing is claimed.
    holder: str

    def renew(self) -> bool:
        """False if another process has taken it, or the database does not answer."""
        return self._update(held_at=_now())

    def release(self) -> None:
        self._update(holder="")

    def _update(self, **values: Any) -> bool:
        if self.holder:
            with suppress(Error), backend.transactions.undurable(PATIENCE_SECONDS):
                ours = Claim.objects.filter(name=self.name, holder=self.holder)
                return bool(ours.update(**values))
        return not self.holder


@contextmanager
def claimed(name: str, duration: int, timeout: float) -> Iterator[NamedClaim | None]:
    """None if another process has it. Raises if the database stays locked for `timeout` seconds."""
    if not connection.get_autocommit():
        # No other process would see the claim, and its row's lock would make them wait.
        yield NamedClaim(name, "")
        return
    rows = Claim.objects.filter(name=name)
    with backend.transactions.undurable(timeout):
        holder = take(rows, duration)
        # A dump that is being loaded may bring the same row, and makes the primary key later.
        if not (holder or rows.exists() or backend.load_state.is_under_way()):
            Claim.objects.bulk_create([Claim(name=name)], ignore_conflicts=True)
            holder = take(rows, duration)
    claim = NamedClaim(name, holder) if holder else None
    try:
        yield claim
    finally:
        if claim:
            claim.release()


def _now() -> RawSQL:
    return RawSQL(backend.dialect.CLOCK, ())
