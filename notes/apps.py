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

    def status_section(self, request: HttpRequest) -> str:
        """HTML for the admin's status page."""
        from notes.admin.search import status_section

        return status_section(request)
