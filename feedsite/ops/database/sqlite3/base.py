"""Checkpoints the log as it grows, in place of SQLite's automatic checkpoints."""

from typing import Any

from django.db.backends.sqlite3 import base

from feedsite.ops.database import timeouts
from notes.utils import checkpoints

MEGABYTE = 1024 * 1024


class DatabaseWrapper(base.DatabaseWrapper):
    # The log's size when a checkpoint last failed, as it does during a backup.
    stuck_at = 0

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        timeout = timeouts.seconds or conn_params["timeout"]
        connection = super().get_new_connection(conn_params | {"timeout": timeout})
        connection.executescript(checkpoints.PRAGMAS)
        return connection

    def _commit(self) -> None:
        super()._commit()  # type: ignore[misc]
        path = self.settings_dict["NAME"]
        size = checkpoints.log_size(path)
        self.stuck_at = min(self.stuck_at, size)
        # Commands checkpoint less often: bulk work rewrites a page often, and it is copied once.
        if size - self.stuck_at > (4 if timeouts.seconds else 200) * MEGABYTE:
            self.stuck_at = 0 if checkpoints.checkpoint(path) else size
