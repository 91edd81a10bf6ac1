"""SQLite checkpoints that no commit can overlap.

Before 3.51.3 (or 3.50.7, 3.44.6), SQLite can lose a commit that resets the write-ahead log while
another connection is starting a checkpoint. Its automatic checkpoints take no write lock, and the
other kinds go ahead without it when it is busy. So connections turn the automatic ones off, and
these hold the write lock on a second connection.
"""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from django.db import connection

# With this limit, the first commit after a whole checkpoint cuts off the rest of the log.
PRAGMAS = "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 0"
HEADER_BYTES = 32
# A header and one page.
EMPTY_BYTES = HEADER_BYTES + 24 + 4096


def log_size(database: str | Path) -> int:
    try:
        return Path(f"{database}-wal").stat().st_size
    except FileNotFoundError:
        return 0


def checkpoint(database: str | Path, patience: float = 0.05) -> bool:
    """Whether the log has been copied to the main file, and begun anew."""
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(database, patience, isolation_level=None)) as lock,
        closing(sqlite3.connect(database, patience, isolation_level=None)) as copier,
    ):
        lock.executescript(f"{PRAGMAS}; BEGIN IMMEDIATE")
        before = _header(database)
        [(_, frames, copied)] = copier.execute("PRAGMA wal_checkpoint(PASSIVE)")
        lock.execute("ROLLBACK")
        if frames == copied >= 0:
            # Any write will do. It begins the log anew unless a reader is still using it.
            lock.execute("PRAGMA user_version = 0")
            return _header(database) != before
    return False


def empty_log(seconds: float = 0) -> None:
    """A reader can prevent it. Then it is tried again until `seconds` have passed."""
    database, deadline = connection.settings_dict["NAME"], time.monotonic() + seconds
    while log_size(database) > EMPTY_BYTES and not checkpoint(database):
        if time.monotonic() >= deadline:
            return
        time.sleep(0.02)


def _header(database: str | Path) -> bytes:
    with Path(f"{database}-wal").open("rb") as log:
        return log.read(HEADER_BYTES)
