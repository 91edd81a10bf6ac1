from typing import Any

from django.db import models


class UncheckedJSONField(models.JSONField):
    """Without Django's JSON_VALID check on SQLite.

    With it, a program that sets trusted_schema=OFF could not open the database under SQLite 3.40.
    """

    def db_check(self, connection: Any) -> None:
        return None
