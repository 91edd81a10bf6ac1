"""Keeps fixtures from overwriting the feeds' history, and fits the test runner's own steps in."""

from contextvars import ContextVar
from functools import wraps
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import signals
from django.dispatch import receiver

from changes import install
from changes.errors import UntrackedWrite
from changes.models import (
    Context,
    Description,
    Epoch,
    Event,
    Head,
    HeldRecord,
    OutboxRow,
    ScopeEntry,
    SnapshotEntry,
    TakeBack,
)

_reloading = ContextVar("changes_reloading", default=False)


@receiver(signals.pre_save, sender=Description)
@receiver(signals.pre_save, sender=Epoch)
@receiver(signals.pre_save, sender=Event)
@receiver(signals.pre_save, sender=Head)
@receiver(signals.pre_save, sender=HeldRecord)
@receiver(signals.pre_save, sender=OutboxRow)
@receiver(signals.pre_save, sender=TakeBack)
def refuse_fixture(sender: Any, raw: bool = False, **kwargs: Any) -> None:
    if raw and not _reloading.get():
        raise UntrackedWrite(
            "A fixture would overwrite the feeds' history. "
            f"Dump it with --exclude {sender._meta.app_label}."
        )


def watch_connections() -> None:
    connection_created.connect(_watch)
    for existing in connections.all(initialized_only=True):
        _watch(existing)


def _watch(connection: Any, **kwargs: Any) -> None:
    creation = connection.creation
    if connection.alias == DEFAULT_DB_ALIAS and "deserialize_db_from_string" not in vars(creation):
        _allow_serialized_rollback(creation)
        _install_in_clones(creation)


def _install_in_clones(creation: Any) -> None:
    """`test --keepdb --parallel` keeps the clones of earlier runs, and migrates none of them."""
    connect = creation.setup_worker_connection

    @wraps(connect)
    def connect_and_install(worker_id: int) -> None:
        connect(worker_id)
        install.after_migrate(DEFAULT_DB_ALIAS, plan=[])

    @wraps(clone := creation.clone_test_db)
    def close_and_clone(*args: Any, **kwargs: Any) -> None:
        # Django copies a SQLite file without its write-ahead log, which closing empties.
        creation.connection.close()
        clone(*args, **kwargs)

    creation.setup_worker_connection, creation.clone_test_db = connect_and_install, close_and_clone


def _allow_serialized_rollback(creation: Any) -> None:
    """Let the test runner reload a whole database, whose records already have their events."""
    load = creation.deserialize_db_from_string

    @wraps(load)
    @transaction.atomic
    def reload(data: str) -> None:
        token = _reloading.set(True)
        try:
            for model in (Context, Description, Event, Head, ScopeEntry, SnapshotEntry, TakeBack):
                model.objects.all().delete()
            load(data)
            OutboxRow.objects.all().delete()
        finally:
            _reloading.reset(token)

    creation.deserialize_db_from_string = reload
