"""Runs real migrations on the shop's tables, which otherwise have none."""

import itertools
from unittest.mock import patch

from django.apps import apps
from django.core.management import call_command
from django.db import connection, migrations
from django.db.migrations.autodetector import MigrationAutodetector
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.migrations.state import ProjectState

_numbers = itertools.count()


def migrate(*steps):
    """Each step is a migration's operations. Together they must end where they began."""
    shop = ProjectState.from_apps(apps)
    shop.models = {key: model for key, model in shop.models.items() if key[0] == "shop"}
    [tables] = MigrationAutodetector(ProjectState(), shop)._detect_changes()["shop"]
    chain = {}
    for operations in [[migrations.SeparateDatabaseAndState(None, tables.operations)], *steps]:
        migration = migrations.Migration(f"step{next(_numbers)}", "shop")
        migration.operations, migration.dependencies = operations, list(chain)[-1:]
        chain["shop", migration.name] = migration
    load_disk = MigrationLoader.load_disk

    def with_shop(loader):
        load_disk(loader)
        loader.disk_migrations.update(chain)
        loader.unmigrated_apps.discard("shop")
        loader.migrated_apps.add("shop")

    try:
        with patch.object(MigrationLoader, "load_disk", with_shop):
            call_command("migrate", verbosity=0)
    finally:
        MigrationRecorder(connection).migration_qs.filter(app="shop").delete()


def update(model, **values):
    return migrations.RunPython(
        lambda apps, _: apps.get_model("shop", model).objects.update(**values)
    )
