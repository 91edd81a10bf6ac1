"""What operators do to a subscription of any kind, from the admin or a command."""

import logging
from collections.abc import Iterable
from typing import Any

from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.models import Q

from changes.backends import backend
from changes.errors import Refusal, choose_from
from changes.feeds import registry
from changes.log import numbering
from changes.recovery import identity, takebacks
from changes.subscriptions.declarations import FUNCTION, HANDLER, MIRROR, check_start, declared
from changes.subscriptions.failures import without_quote
from changes.subscriptions.models import (
    COPIED,
    UNDECLARED,
    UNMIGRATED,
    BaseSubscription,
    S,
    Subscription,
    tables,
    with_identities,
)
from changes.subscriptions.reader import Reader, Resync

logger = logging.getLogger(__name__)

SKIPS_KEPT = 100
RESTARTED = "It was restarted."
OBSTACLES = {
    "no feed": "its feed is no longer declared",
    UNDECLARED: "it is no longer declared",
    UNMIGRATED: "its declaration differs from the one that migrate last saw",
}


def every() -> list[BaseSubscription]:
    return with_identities(row for table in tables() for row in table.objects.order_by("pk"))


def find(name: str) -> BaseSubscription:
    for table in tables() if name.isascii() and name.isprintable() else ():
        if found := table.objects.filter(pk=name).first():
            return found  # type: ignore[no-any-return]
    if name in declared:
        raise Refusal(f"The subscription {name} has not begun. Run the migrate command.")
    choices = choose_from(map(str, every()[:20]))
    raise Refusal(f"There is no subscription {name[:80]!r}. {choices}")


@transaction.atomic
def pause(row: S, reason: str) -> S:
    if (row := lock(row)).paused:
        return row
    takebacks.note(row.pause_takeback, [row.pk])
    return change(row, paused=reason)


@transaction.atomic
def resume(row: S) -> S:
    """Resume from the cursor at once, and bind the subscription to this database's identity."""
    (row := lock(row)).check_resumable()
    takebacks.reverse(row.pause_takeback, row.pk)
    # Revoke a stalled call's lease, so that it can commit nothing and another call can begin.
    holder = "" if row.is_stalled else row.holder
    values = {"failures": 0, "retry_at": 0, "holder": holder}
    return change(row, paused="", identity=identity.present(), **values)


def restart(row: S, start: str) -> S:
    """Move the cursor to now, the start or the snapshot. A mirror builds its copy anew."""
    check_runnable(row)
    check_start(registry[row.feed], start)
    if start not in (valid := starts_of(row)):
        raise Refusal(f"{row} is a {row.kind}, which can restart only from: {', '.join(valid)}.")
    if start == "now":
        # Number the backlog first, so that earlier writes are not delivered.
        numbering.number_all(registry[row.feed])
    reader = Reader.of(row)
    cursor = reader.start(start)
    # A snapshot names no record that was deleted, so a copy must first be dropped.
    has_copy = start == "snapshot" and row.kind in (FUNCTION, MIRROR)
    order = Resync.because(RESTARTED, reader, cursor).dumps() if has_copy else ""
    with transaction.atomic():
        check_runnable(row := lock(row))
        return start_anew(row, order, **reader.place(cursor), **row.values_to_start_anew(start))


def starts_of(row: BaseSubscription) -> list[str]:
    """Where it can restart from."""
    if row.kind == MIRROR:
        return ["snapshot"]
    has_snapshot = row.kind != HANDLER and registry[row.feed].snapshot
    return ["now", "start", *["snapshot"] * has_snapshot]


def with_skips(
    row: BaseSubscription, now: int, operator: str, skips: Iterable[tuple[str, str]]
) -> list[Any]:
    """A new value for `skipped`, from pairs of what was skipped and its error."""
    new = [[now, operator, name, without_quote(error)] for name, error in skips]
    logger.warning("%r skips %r of the %s %s.", operator, [it[2] for it in new], row.kind, row)
    return [*new[::-1], *row.skipped][:SKIPS_KEPT]


def start_anew(row: S, order: str, **values: Any) -> S:
    """Store a new cursor and any order to resync, and revoke the lease of a running batch."""
    values |= {"failures": 0, "retry_at": 0, "failing_at": None}
    return change(row, holder="", pending_resync=order, **values)


@transaction.atomic
def remove(row: Subscription) -> None:
    """Delete an undeclared subscription's row, which was kept in case it was declared again."""
    if (row := lock(row)).obstacle != UNDECLARED:
        raise Refusal(f"{row} is still declared. Delete its declaration first.")
    # Reverse the pause, or a restore would pause a later subscription of the same name.
    takebacks.reverse(row.pause_takeback, row.pk)
    row.delete()


def check_runnable(row: BaseSubscription) -> None:
    if row.obstacle:
        raise Refusal(f"{row} cannot run, since {OBSTACLES[row.obstacle]}.")


def check_not_a_copy(row: BaseSubscription) -> None:
    if row.is_in_a_copy:
        raise Refusal(f"{row} is paused. {COPIED}")


def lock(row: S) -> S:
    """Lock the subscription's row, and return it freshly read."""
    backend.transactions.limit_idleness()
    found: S | None = type(row).objects.select_for_update().filter(pk=row.pk).first()
    if not found:
        raise Refusal(f"{row} has just been removed.")
    return found


def change(row: S, **values: Any) -> S:
    vars(row).update(values)
    row.save(using=DEFAULT_DB_ALIAS, update_fields=values)
    return row


def keep_pauses_through_restores(table: type[BaseSubscription], *, is_local: bool = False) -> None:
    takebacks.Kind(
        table.pause_takeback,
        "pause",
        table,
        "id",
        exposed=Q(paused=""),
        taken=~Q(paused=""),
        repeat=lambda row, before: pause(
            row, before.paused if before else "It had been paused before a restore."
        ),
        is_local=is_local,
    )


# Another node's subscription of the same name is another subscription.
keep_pauses_through_restores(Subscription, is_local=True)
