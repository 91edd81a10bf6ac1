from typing import Any

from django.core import checks
from django.db import connection


@checks.register()
def check_database(**kwargs: Any) -> list[checks.CheckMessage]:
    if connection.vendor not in ("sqlite", "postgresql"):
        return [checks.Error("Change feeds need SQLite or PostgreSQL.", id="changes.E001")]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    if connection.vendor == "sqlite" and mode.upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        return [
            checks.Warning(
                "Concurrent writers will fail with 'database is locked'.",
                hint="Add 'transaction_mode': 'IMMEDIATE' to the database's OPTIONS.",
                id="changes.W001",
            )
        ]
    return []
