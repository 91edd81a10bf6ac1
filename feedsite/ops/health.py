"""Whether readers and writers would be served just now."""

import shutil
import time
from pathlib import Path

from django.db import connection

from changes.backends import backend
from changes.errors import RetryLater
from changes.feeds import registry
from changes.monitoring import problems
from changes.utils import sql

LOCK_SECONDS = 1.5
LEAST_FREE_BYTES = 1024 * 1024

# When the last probe began, and what it raised.
_last: tuple[float, Exception | None] = (0.0, None)


def check(asked_at: float) -> None:
    """Raises the cause if not. Those who asked before a probe began share it."""
    global _last
    started, error = _last
    if started <= asked_at:
        started, error = time.monotonic(), None
        try:
            _probe()
        except Exception as cause:
            error = cause
        _last = started, error
    if error:
        raise error.with_traceback(None)


def _probe() -> None:
    for feed in registry.values():
        problems.check_backlog(feed)
    with backend.transactions.short(LOCK_SECONDS):
        if connection.vendor == "sqlite":
            if shutil.disk_usage(Path(connection.settings_dict["NAME"])).free < LEAST_FREE_BYTES:
                raise RetryLater("The database's disk is full.", seconds=10)
            # A write that changes nothing.
            sql.run("PRAGMA user_version = 0")
        else:
            names = connection.introspection.django_table_names(include_views=False)
            tables = ", ".join(map(connection.ops.quote_name, names))
            sql.run(f"LOCK TABLE {tables} IN ROW EXCLUSIVE MODE")
            # A lock that blocks nobody, but has to be committed like any write.
            sql.run("SELECT 1 FROM changes_epoch LIMIT 1 FOR KEY SHARE")
