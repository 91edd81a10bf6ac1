from typing import Any

from django.apps import AppConfig
from django.db import connection
from django.http import HttpRequest


class NotesConfig(AppConfig):
    name = "notes"

    def ready(self) -> None:
        from changes import scheduler
        from notes import removals, takebacks  # noqa: F401
        from notes.search import indexer
        from notes.utils import checkpoints

        scheduler.every(2, removals.go_on)
        scheduler.every(indexer.SECONDS, indexer.catch_up)
        if connection.vendor == "sqlite":
            scheduler.every(5, checkpoints.empty_log)

    def feed_status(self, request: HttpRequest, verdict: Any) -> object:
        """A table for the admin's status page."""
        from notes.admin.search import status_table

        return status_table(request, verdict)
