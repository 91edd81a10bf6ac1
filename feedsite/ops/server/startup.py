"""Brings the database to where it can be served."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from django.conf import settings
from django.contrib.auth.models import User
from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.models import Q
from filelock import FileLock

from changes.utils import sql

logger = logging.getLogger(__name__)

STARTUP_LOCK = int.from_bytes(b"feedsite")


@contextmanager
def lock() -> Iterator[None]:
    """Without this, two servers started together would both migrate, and one would fail."""
    if connection.vendor == "sqlite":
        with FileLock(settings.DATA_DIR / "startup.lock", mode=0o600):
            yield
        return
    # A transaction's lock, on a connection of its own, also holds behind a pooler.
    with closing(connections.create_connection(DEFAULT_DB_ALIAS)) as open_requests:
        open_requests.set_autocommit(False)
        open_requests.cursor().execute("SELECT pg_advisory_xact_lock(%s)", [STARTUP_LOCK])
        done = threading.Event()

        # The database ends an idle transaction, so only a host that freezes loses the lock.
        def stay_active() -> None:
            while not done.wait(1):
                open_requests.connection.execute("SELECT 1")

        (thread := threading.Thread(target=stay_active, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def warn_if_not_durable() -> None:
    """Unlike the other settings that we rely on, a connection cannot turn this one on."""
    if connection.vendor == "postgresql" and sql.run("SHOW fsync") == [("off",)]:
        logger.warning("PostgreSQL has fsync off, so a power cut may damage the database.")


def create_first_operator() -> str | None:
    """The password of the new `admin`, if there was no operator."""
    if User.objects.filter(Q(is_staff=True) | Q(username="admin")).exists():
        return None
    password = secrets.token_hex(12)
    User.objects.create_superuser("admin", password=password)
    return password
