from django.apps import AppConfig
from django.db import connection


class NotesConfig(AppConfig):
    name = "notes"

    def ready(self) -> None:
        from changes import upkeep
        from notes import erasure

        if connection.vendor == "sqlite":
            upkeep.every(5, erasure.flush_log)
