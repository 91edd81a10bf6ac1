"""Stores each declared subscription, at `migrate`.

A subscription that is no longer declared keeps its row, and continues if it is declared again.
"""

from typing import Any

from django.db import transaction
from django.dispatch import receiver

from changes import install
from changes.backends import backend
from changes.log import numbering
from changes.recovery import identity
from changes.subscriptions import actions
from changes.subscriptions.declarations import MIRROR, Declaration, declared
from changes.subscriptions.models import Subscription, tables
from changes.subscriptions.reader import Reader, Resync

CHANGED = "The subscription's feed or scope has changed."


@receiver(install.feeds_installed)
def store_declared(**kwargs: Any) -> None:
    for it in declared.values():
        if not Subscription.objects.filter(pk=it.name, declaration=it.digest).exists():
            _store(it)


def as_row(it: Declaration) -> Subscription:
    """An unsaved row for a declaration, with no cursor."""
    scope = {"scope": it.scope, "scope_value": it.scope_value}
    return Subscription(
        id=it.name, kind=it.kind, feed=it.feed.name, destination=it.destination_name, **scope
    )


def _store(it: Declaration) -> None:
    # Number the backlog first, so that earlier writes are not delivered.
    numbering.number_all(it.feed)
    reader = Reader.of(new := as_row(it))
    fields = ("kind", "feed", "scope", "scope_value", "destination")
    values = {name: getattr(new, name) for name in fields}
    values |= {"declaration": it.digest, "scope_key": reader.query.scope_key}
    start = reader.start(it.start)
    anew = reader.start("snapshot" if it.feed.snapshot else "now")
    with transaction.atomic():
        backend.transactions.limit_idleness()
        defaults = values | reader.place(start) | {"identity": _identity()}
        row, _ = Subscription.objects.select_for_update().get_or_create(defaults, pk=it.name)
        if row.declaration == it.digest:
            return
        # A new destination gets no order to resync, which would overwrite any copy already there.
        goes_on = row.kind == it.kind and (it.kind != MIRROR or row.destination == new.destination)
        order = Resync.because(CHANGED, reader, anew).dumps() if goes_on else ""
        values |= reader.place(anew if goes_on else start)
        actions.start_anew(row, order, **values)


def _identity() -> str:
    """A new subscription's identity. In a copy it takes the other rows', so it is paused too."""
    accepted = identity.accepted()
    stored = {it for table in tables() for it in table.objects.values_list("identity", flat=True)}
    return accepted[0] if not stored or stored.intersection(accepted) else str(min(stored))
