"""Stores each declared subscription, at `migrate`.

A subscription that is no longer declared keeps its row, and continues if it is declared again.
"""

from typing import Any

from django.db import transaction
from django.dispatch import receiver

from changes import install
from changes.log import numbering
from changes.recovery import identity
from changes.subscriptions import actions, failed_deliveries
from changes.subscriptions.declarations import MIRROR, Declaration, declared
from changes.subscriptions.models import Subscription, tables
from changes.subscriptions.reader import Reader, Resync

CHANGED = "The subscription's feed, scope, model or mappings have changed."


@receiver(install.feeds_installed)
def store_declared(**kwargs: Any) -> None:
    stored = dict(Subscription.objects.values_list("pk", "declaration")) if declared else {}
    if changed := [it for it in declared.values() if stored.get(it.name) != it.digest]:
        # Number the backlog first, so that earlier writes are not delivered.
        for feed in {it.feed for it in changed}:
            numbering.number_all(feed)
        ours = _identity()
        # Another host's migrate may be storing the same ones.
        new = [_first_row(it, ours) for it in changed if it.name not in stored]
        Subscription.objects.bulk_create(new, ignore_conflicts=True)
        for it in changed:
            if it.name in stored:
                _change(it)


def as_row(it: Declaration) -> Subscription:
    """An unsaved row for a declaration, with no cursor."""
    scope = {"scope": it.scope, "scope_value": it.scope_value}
    return Subscription(
        id=it.name, kind=it.kind, feed=it.feed.name, destination=it.destination_name, **scope
    )


def _first_row(it: Declaration, identity: str) -> Subscription:
    reader = Reader.of(row := as_row(it))
    vars(row).update(reader.place(reader.start(it.start)))
    row.declaration, row.scope_key, row.identity = it.digest, reader.query.scope_key, identity
    return row


def _change(it: Declaration) -> None:
    reader = Reader.of(new := _first_row(it, ""))
    fields = ("kind", "feed", "scope", "scope_value", "scope_key", "destination", "declaration")
    values = {name: getattr(new, name) for name in (*fields, "cursor", "position", "started_at")}
    anew = reader.start("snapshot" if new.resyncs_with_snapshot else "now")
    with transaction.atomic():
        if (row := actions.lock(new)).declaration == it.digest:
            return
        if row.kind != it.kind:
            failed_deliveries.of(row).delete()
        # A new destination gets no order to resync, which would overwrite any copy already there.
        if row.kind == it.kind and (it.kind != MIRROR or row.destination == new.destination):
            order = Resync.because(CHANGED, reader, anew).dumps()
            actions.start_anew(row, order, **values | reader.place(anew))
        else:
            actions.start_anew(row, "", **values)


def _identity() -> str:
    """A new subscription's identity. In a copy it takes the other rows', so it is paused too."""
    accepted = identity.accepted()
    stored = {it for table in tables() for it in table.objects.values_list("identity", flat=True)}
    return accepted[0] if not stored or stored.intersection(accepted) else str(min(stored))
