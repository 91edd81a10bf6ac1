"""Brings the database to where it can be served."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager

from django.conf import settings
from django.contrib.auth.models import User
from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.models import Q
from filelock import FileLock

STARTUP_LOCK = int.from_bytes(b"feedsite")


@contextmanager
def alone() -> Iterator[None]:
    """Without this, two servers started together would both migrate, and one would fail."""
    if connection.vendor == "sqlite":
        with FileLock(settings.DATA_DIR / "startup.lock", mode=0o600):
            yield
        return
    # A transaction's lock, on a connection of its own, also holds behind a pooler.
    with closing(connections.create_connection(DEFAULT_DB_ALIAS)) as holder:
        holder.set_autocommit(False)
        holder.cursor().execute("SELECT pg_advisory_xact_lock(%s)", [STARTUP_LOCK])
        yield


def create_first_operator() -> str | None:
    """The password of the new `admin`, if there was no operator."""
    if User.objects.filter(Q(is_staff=True) | Q(username="admin")).exists():
        return None
    password = secrets.token_hex(12)
    User.objects.create_superuser("admin", password=password)
    return password
