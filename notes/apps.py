from django.apps import AppConfig
from django.db import connection


class NotesConfig(AppConfig):
    name = "notes"

    def ready(self) -> None:
        from changes import upkeep
        from notes import takebacks  # noqa: F401
        from notes.utils import checkpoints

        if connection.vendor == "sqlite":
            upkeep.every(5, checkpoints.empty_log)
