"""Finds set-ups in which a feed would serve wrong records, so that they can be refused."""

from collections.abc import Iterable, Iterator

from django.conf import settings

from changes.backends import backend
from changes.capture.tables import Capture

TENANT_SCHEMAS = (
    "{table} is in each tenant's schema, and a feed cannot follow such a table. Track only models"
    " of the shared schema."
)
ROW_SECURITY = (
    "Row-level security applies to {table} for this database role, so a feed could not tell a"
    " hidden row from a deleted one. Run migrate, upkeep and the feeds' views as a role that"
    " bypasses it."
)


def in_settings(captures: Iterable[Capture]) -> Iterator[str]:
    # The setting of django-tenants. An entry names an app or its AppConfig.
    tenant_apps = getattr(settings, "TENANT_APPS", ())
    for table, app in {it.table: it.model._meta.app_config for it in captures}.items():
        config = type(app)
        if app and {app.name, f"{config.__module__}.{config.__name__}"} & {*tenant_apps}:
            yield TENANT_SCHEMAS.format(table=table)


def in_database(captures: Iterable[Capture]) -> Iterator[str]:
    for table in dict.fromkeys(it.table for it in captures):
        if backend.catalog.is_in_tenant_schema(table):
            yield TENANT_SCHEMAS.format(table=table)
        elif backend.catalog.hides_rows(table):
            yield ROW_SECURITY.format(table=table)
