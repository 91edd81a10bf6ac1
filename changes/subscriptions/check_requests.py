"""The checks and repairs of mirrors that operators ask for, and `upkeep` carries out."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error, transaction
from django.db.models import QuerySet

from changes import claims
from changes.backends import backend
from changes.client.connections import Lane
from changes.errors import Refusal
from changes.log import rewrites
from changes.subscriptions import actions, check_results, mirror_check
from changes.subscriptions.check_results import CLAIM
from changes.subscriptions.declarations import MIRROR, declared
from changes.subscriptions.models import BaseSubscription, MirrorCheck, Subscription
from changes.utils import sql
from changes.utils.threads import as_job, in_background

logger = logging.getLogger(__name__)

RENEW_SECONDS = 2.0


def is_needed() -> bool:
    return any(it.kind == MIRROR for it in declared.values())


def check_requestable(row: BaseSubscription, *, repair: bool) -> None:
    mirror_check.check_possible(row, repair=repair)
    if (checks := check_results.of(row)) and checks.requested:
        raise Refusal(f"A {checks.requested} of {row} has been requested already.")


@transaction.atomic
def request(row: BaseSubscription, *, repair: bool) -> None:
    check_requestable(actions.lock(row), repair=repair)
    values = {"requested_at": sql.clock(), "wants_repair": repair}
    MirrorCheck.objects.update_or_create(subscription_id=row.pk, defaults=values)


def carry_out() -> None:
    """Run each, oldest first. A request ends with its result, so an interrupted one reruns."""
    requests = MirrorCheck.objects.filter(requested_at__isnull=False)
    for name in list(requests.order_by("requested_at").values_list("pk", flat=True)):
        # During a deploy, leave it to the code that is in charge.
        row = Subscription.objects.filter(Subscription.runnable(), pk=name, kind=MIRROR).first()
        if not (row and rewrites.may_repair(declared[name].sources)):
            continue
        if holder := claims.take(requests.filter(pk=name), CLAIM):
            with _renewing(ours := MirrorCheck.objects.filter(pk=name, holder=holder)):
                _run(row, ours.get().wants_repair)


def _run(row: Subscription, repair: bool) -> None:
    try:
        mirror_check.check_possible(row, repair=repair)
    except Refusal as refusal:
        check_results.Attempt(row, repair=repair).fail(refusal)
        return
    try:
        with backend.connections.borrowing(Lane.SLOW):
            mirror_check.check(row, repair=repair)
    except Exception as error:
        trace = not isinstance(error, Refusal | Error)
        logger.warning("The check of the mirror %s failed: %s", row, error, exc_info=trace)


@contextmanager
def _renewing(claimed: QuerySet[MirrorCheck]) -> Iterator[None]:
    """Renew from another thread, since a check spends long in one snapshot or one call."""
    done = threading.Event()

    @in_background()
    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(Error), as_job(Lane.URGENT):
                claimed.update(held_at=sql.clock())

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        claimed.update(holder="")
