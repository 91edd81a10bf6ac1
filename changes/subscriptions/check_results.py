"""Stores the result of each mirror's last check, and tells whether another is on its way."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from django.db import Error, transaction

from changes import claims
from changes.subscriptions import actions
from changes.subscriptions.declarations import MIRROR
from changes.subscriptions.failures import Failure, without_quote
from changes.subscriptions.models import BaseSubscription, MirrorCheck
from changes.utils import sql
from changes.utils.times import SECOND

# A check that is silent for this long is begun again.
CLAIM = 20 * SECOND
MOST_KEPT = 20


@dataclass
class Result:
    """The fields of `client.Report`, and what the comparison with the tables adds."""

    records: int = 0
    differences: int = 0
    pending: int = 0
    rebuild_reason: str = ""
    is_repaired: bool = False
    # How many differences no repair can mend, since the function fails for those records.
    undescribed: int = 0
    # The first differences, each as its record's type and id, and the problem.
    differing: list[list[str]] = field(default_factory=list)


class Checks:
    """What is known of one mirror's checks."""

    def __init__(self, row: BaseSubscription, stored: MirrorCheck, is_claimed: bool) -> None:
        self.last = Result(**stored.result) if stored.result else None
        self.ended_at, self.error, self.failed_at = stored.ended_at, stored.error, stored.failed_at
        # "check" or "repair", while one is waiting or under way.
        self.requested = kind_of(stored.wants_repair) if stored.requested_at else ""
        self.is_under_way = is_claimed
        self.is_of_an_earlier_copy = bool(self.last) and stored.ended_at < row.started_at

    @property
    def last_kind(self) -> str:
        return kind_of(bool(self.last and self.last.is_repaired))

    @property
    def wrong(self) -> int:
        """How many records the last check left wrong in the present copy."""
        if not self.last or self.is_of_an_earlier_copy:
            return 0
        return self.last.undescribed if self.last.is_repaired else self.last.differences


def kind_of(is_repair: bool) -> str:
    return "repair" if is_repair else "check"


def of_all(rows: Iterable[BaseSubscription]) -> dict[str, Checks]:
    """By name, for the mirrors among `rows`."""
    if not (mirrors := {row.pk: row for row in rows if row.kind == MIRROR}):
        return {}
    found = MirrorCheck.objects.filter(pk__in=mirrors)
    stored = found.in_bulk()
    claimed = set(found.filter(claims.is_held(CLAIM)).values_list("pk", flat=True))
    return {
        name: Checks(row, stored.get(name) or MirrorCheck(), name in claimed)
        for name, row in mirrors.items()
    }


def of(row: BaseSubscription) -> Checks | None:
    return of_all([row]).get(row.pk)


class Attempt:
    """Stores how one check ends, and ends the request that it answers, if any."""

    def __init__(self, row: BaseSubscription, *, repair: bool) -> None:
        self.row, self.repair = row, repair
        stored = MirrorCheck.objects.filter(pk=row.pk)
        answered = stored if repair else stored.filter(wants_repair=False)
        # A request that comes later may concern what this check has passed.
        self.requested_at = answered.values_list("requested_at", flat=True).first()

    def succeed(self, result: Result) -> None:
        kept = asdict(result) | {"differing": result.differing[:MOST_KEPT]}
        self._store(result=kept, ended_at=sql.clock(), error="")

    def fail(self, error: Exception) -> None:
        """The last result stays, since it is still the best that is known."""
        failure = Failure.of(error, f"A {kind_of(self.repair)} could not finish")
        with suppress(Error):
            self._store(error=str(failure), failed_at=sql.clock())

    @transaction.atomic
    def _store(self, error: str, **values: object) -> None:
        # The error may quote a record that has been forgotten since the check began.
        is_safe = actions.lock(self.row).erasures == self.row.erasures
        values["error"] = error if is_safe else without_quote(error)
        MirrorCheck.objects.update_or_create(subscription_id=self.row.pk, defaults=values)
        answered = MirrorCheck.objects.filter(pk=self.row.pk, requested_at=self.requested_at)
        answered.update(requested_at=None)
