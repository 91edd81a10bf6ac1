from django.apps import AppConfig
from django.db import connection


class NotesConfig(AppConfig):
    name = "notes"

    def ready(self) -> None:
        from changes import scheduling
        from notes import removals, takebacks  # noqa: F401
        from notes.utils import checkpoints

        scheduling.every(2, removals.go_on)
        if connection.vendor == "sqlite":
            scheduling.every(5, checkpoints.empty_log)
