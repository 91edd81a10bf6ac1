import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, OperationalError, connection, connections, transaction
from django.db.models import Model
from django.utils import timezone

from changes.backends import backend
from changes.capture import triggers
from changes.client.files import replacing
from changes.errors import Refusal
from changes.models import Epoch, Head
from changes.recovery import epochs, witness
from changes.utils import sql
from changes.utils.chunks import Advance
from feedsite.ops.backups import archive
from feedsite.ops.backups.carry_over import CarryOver
from notes import erasure

LOCK_SECONDS = 60
STALL_SECONDS = 300


def back_up(path: Path, advance: Advance) -> None:
    with backend.transactions.snapshot():
        _write(path, advance)


class Restored(NamedTuple):
    epoch: Epoch
    # A backup of what was replaced.
    kept: Path
    carried: list[str]


def restore(backup: str, *, by: str, name: str, exact: bool, advance: Advance) -> Restored:
    """Swap in an opened backup. Unless it is to be exact, what was taken back stays so."""
    kept = settings.DATA_DIR / f"replaced-{timezone.now():%Y%m%d-%H%M%S-%f}.backup"
    with _unchecked(DEFAULT_DB_ALIAS), _alone():
        # Under the lock, so that no acknowledged write is in neither place.
        _write(kept, advance)
        lost = Epoch.objects.latest()
        used = {head.feed: max(head.position, head.reserved) for head in Head.objects.all()}

        models = archive.tables(apps)
        with triggers.lifted():
            tables = [model._meta.db_table for model in models]
            _execute(connection.ops.sql_flush(no_style(), tables))
            archive.copy_rows(apps, backup, DEFAULT_DB_ALIAS, advance)
        if connection.vendor == "postgresql":
            _execute([_advance_sequence(model) for model in models if model._meta.auto_field])

        with archive.attached(kept) as replaced:
            carry_over = CarryOver(replaced, DEFAULT_DB_ALIAS)
            carried = [] if exact else list(carry_over.apply())
            if exact:
                carry_over.leave_undone()

        epochs.reserve(used)
        epoch = epochs.rotate(
            by=by,
            reason=f"Restored from {name!r}.",
            newer_than=lost.started_at,
            test_events=lost.serves_test_events,
        )
        erasure.flush_log_on_commit()
    witness.check()
    # Adds the feeds and permissions that an older release lacked.
    call_command("migrate", verbosity=0)
    if connection.vendor == "postgresql":
        _execute([f"ANALYZE {sql.quoted_tables()}"])
    return Restored(epoch, kept, carried)


def _write(path: Path, advance: Advance) -> None:
    with replacing(path) as draft, archive.attached(draft) as alias:
        live_apps = archive.create_like_live(alias)
        with _unchecked(alias), transaction.atomic(alias):
            archive.copy_rows(live_apps, DEFAULT_DB_ALIAS, alias, advance)


def _unchecked(alias: str) -> AbstractContextManager[None]:
    """While one foreign key is unresolved, SQLite scans for its children on every write.

    A snapshot's keys are sound, and a backup's are checked when it is opened.
    """
    return connections[alias].constraint_checks_disabled()


@contextmanager
def _alone() -> Iterator[None]:
    """A transaction that no writer overlaps. On SQLite every transaction is one."""
    deadline = time.monotonic() + LOCK_SECONDS
    with transaction.atomic(durable=True):
        if connection.vendor == "postgresql":
            # Files are written and synced meanwhile. A restore that freezes still ends in time.
            limits = ("idle_in_transaction_session_timeout", "statement_timeout")
            _execute([f"SET LOCAL {limit} = '{STALL_SECONDS}s'" for limit in limits])
        while connection.vendor == "postgresql" and not _lock_tables():
            if time.monotonic() > deadline:
                raise Refusal("A long transaction, such as a backup, is using the database.")
        yield


def _lock_tables() -> bool:
    # Giving way before PostgreSQL looks for deadlocks keeps it from aborting either side.
    try:
        with transaction.atomic():
            lock = f"LOCK TABLE {sql.quoted_tables()} IN ACCESS EXCLUSIVE MODE"
            _execute(["SET LOCAL lock_timeout = '200ms'", lock])
    except OperationalError:
        if not connection.is_usable():
            raise
        return False
    return True


def _advance_sequence(model: type[Model]) -> str:
    # Never backwards: a rollback would not undo that, and new rows would collide with live ones.
    table = model._meta.db_table
    sequence = f"pg_get_serial_sequence('{table}', 'id')"
    return (
        f"SELECT setval({sequence}, greatest(nextval({sequence}), (SELECT max(id) FROM {table})))"
    )


def _execute(statements: list[str]) -> None:
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
