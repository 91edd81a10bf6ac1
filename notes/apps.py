from django.apps import AppConfig
from django.db import connection


class NotesConfig(AppConfig):
    name = "notes"

    def ready(self) -> None:
        from changes import scheduler
        from notes import removals, takebacks  # noqa: F401
        from notes.utils import checkpoints

        scheduler.every(2, removals.go_on)
        if connection.vendor == "sqlite":
            scheduler.every(5, checkpoints.empty_log)
