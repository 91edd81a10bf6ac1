from typing import Any

from django.db import models


class UncheckedJSONField(models.JSONField):
    """A JSONField without Django's JSON_VALID check on SQLite.

    With the check, a program that sets trusted_schema=OFF cannot open the database in SQLite 3.40.
    """

    def db_check(self, connection: Any) -> None:
        return None
