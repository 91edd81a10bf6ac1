"""The engine's settings and their defaults. A project sets each with the prefix CHANGES_."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from django.conf import settings

DEFAULTS = {
    "STATE_DIR": None,
    "STATE_URL": None,
    "IDENTITY": None,
    "MAX_CONNECTIONS": 10,
    "METRICS_TOKEN": None,
    "SERVE_TEST_EVENTS": False,
    "WEBHOOK_NETWORKS": (),
}


class Settings:
    """Reads the project's settings on each use, so that `override_settings` works."""

    # Where this host keeps what it has seen, to notice a restore.
    STATE_DIR: str | PathLike[str] | None
    # A Redis server to keep it in, in place of the folder.
    STATE_URL: str | None
    # Names the environment in which subscriptions may run, in place of facts about its database.
    IDENTITY: str | None
    # For all of a process's background threads together.
    MAX_CONNECTIONS: int
    METRICS_TOKEN: str | None
    SERVE_TEST_EVENTS: bool
    # Networks that webhooks may lead to though they are not public, also over http.
    WEBHOOK_NETWORKS: Sequence[Any]

    @property
    def has_valid_pool(self) -> bool:
        """One connection is for a function, one for its lease, and one for the probe."""
        return type(self.MAX_CONNECTIONS) is int and self.MAX_CONNECTIONS >= 3

    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(f"CHANGES_{name} is not a setting.")
        return getattr(settings, f"CHANGES_{name}", DEFAULTS[name])


conf = Settings()
