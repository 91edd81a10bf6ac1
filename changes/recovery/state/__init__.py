"""What the engine keeps outside the database, in a folder or in Redis."""

from functools import cache
from importlib.util import find_spec
from os import fspath
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

from changes.conf import conf
from changes.recovery.state.base import Store, Unreachable
from changes.recovery.state.folder import Folder

__all__ = ["Store", "Unreachable", "store"]


def store() -> Store | None:
    if conf.STATE_URL:
        return _redis(conf.STATE_URL, conf.IDENTITY or "")
    return _folder(fspath(conf.STATE_DIR)) if conf.STATE_DIR else None


@cache
def _folder(path: str) -> Store:
    return Folder(Path(path))


@cache
def _redis(url: str, namespace: str) -> Store:
    if not find_spec("redis"):
        raise ImproperlyConfigured("CHANGES_STATE_URL needs feedsite-changes[redis].")
    from changes.recovery.state.redis import RedisStore

    try:
        found = RedisStore(url, namespace)
        found.client.server.connection_pool.make_connection()
    except (AttributeError, TypeError, ValueError):
        # The library's message may quote the password.
        message = "CHANGES_STATE_URL must be a URL such as redis://localhost:6379/0."
        raise ImproperlyConfigured(message) from None
    return found
