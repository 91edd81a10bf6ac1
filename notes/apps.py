from django.apps import AppConfig
from django.db import connection


class NotesConfig(AppConfig):
    name = "notes"

    def ready(self) -> None:
        from changes import upkeep
        from notes import removals, takebacks  # noqa: F401
        from notes.utils import checkpoints

        upkeep.every(2, removals.go_on)
        if connection.vendor == "sqlite":
            upkeep.every(5, checkpoints.empty_log)
