from typing import Any

from django.apps import AppConfig
from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models.signals import post_migrate


class DirectoryConfig(AppConfig):
    name = "feedsite.directory"

    def ready(self) -> None:
        from changes import scheduler
        from feedsite.directory import takebacks  # noqa: F401
        from feedsite.directory.actions import rechecks

        scheduler.every(60, rechecks.recheck_due)
        post_migrate.connect(_make_placeholder, sender=self)


def _make_placeholder(using: str, **signal: Any) -> None:
    """Before it is needed, so that every backup has it and serving it needs no write."""
    from feedsite.directory import publishing
    from feedsite.directory.models import Placeholder

    tables = connection.introspection.table_names() if using == DEFAULT_DB_ALIAS else ()
    if Placeholder._meta.db_table in tables:
        publishing.own_placeholder()
