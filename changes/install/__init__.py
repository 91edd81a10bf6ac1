"""What `migrate` does for feeds: it installs their triggers and brings readers up to date."""

from itertools import chain
from typing import Any

from django.apps import apps
from django.core.management import CommandError
from django.db import DEFAULT_DB_ALIAS, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.dispatch import Signal
from django.utils import timezone

from changes.backends import backend
from changes.capture import obstacles, triggers
from changes.capture.tables import declared_captures
from changes.conf import conf
from changes.feeds import Feed, registry
from changes.install import execute_wrappers, noticed_triggers, reconciliation, trigger_setup
from changes.log import noticing
from changes.models import Audit, Description, Epoch, Head, OutboxRow, Snapshot, SnapshotEntry
from changes.pipeline import deploys
from changes.recovery import epochs, identity, lineage
from changes.utils import catalog_cache, query_caches

# Sent at the end of a `migrate` that has brought every table and feed up to date.
feeds_installed = Signal()


def before_migrate(using: str, plan: Any = None, **kwargs: Any) -> None:
    if using == DEFAULT_DB_ALIAS:
        execute_wrappers.stop_watching()
        _refuse_during_a_load()
        with catalog_cache.in_use():
            triggers.load_noticed()
            _refuse_obstacles()
        if plan and not backend.load_state.is_subscriber():
            execute_wrappers.watch()


def after_migrate(using: str, plan: Any = None, **kwargs: Any) -> None:
    if using != DEFAULT_DB_ALIAS:
        return
    execute_wrappers.stop_watching()
    with catalog_cache.in_use():
        if is_migrated():
            # There is no plan after a flush. Loading the migrations would slow every test down.
            _install(is_up_to_date=plan is None and identity.is_test_run())


def _install(*, is_up_to_date: bool) -> None:
    backend.log.install()
    # A logical subscriber gets its heads, events and repairs from the publisher.
    if backend.load_state.is_subscriber():
        return
    _refuse_during_a_load()
    triggers.load_noticed()
    _refuse_obstacles()
    behind = set() if is_up_to_date else unmigrated_apps()
    _create_heads(in_charge=not behind)
    lineage.record_if_unknown()
    # Take charge first, so the old code neither describes a write nor restores its triggers.
    if not behind:
        _take_charge()
    trigger_setup.install_triggers(behind)
    backend.load_state.mark_whole()
    Head.objects.exclude(migrating_until=0).update(migrating_until=0)
    # Describing reads records through the current models, so every table must be migrated.
    if not behind:
        noticed_triggers.follow_all()
        reconciliation.reconcile()
        feeds_installed.send(None)


def is_migrated() -> bool:
    """Whether the engine's own tables are as its models expect."""
    columns = backend.triggers.columns
    return all(
        {field.column for field in model._meta.concrete_fields}
        <= columns(model._meta.db_table).keys()
        for model in apps.get_app_config("changes").get_models()
    )


@query_caches.bypassed()
def unmigrated_apps() -> set[str]:
    executor = MigrationExecutor(connection)
    plan = executor.migration_plan(executor.loader.graph.leaf_nodes())
    return {migration.app_label for migration, _ in plan}


def _refuse_during_a_load() -> None:
    if backend.load_state.is_loading():
        raise CommandError(
            "A dump seems to be loading into this database. Run migrate once it has ended, and "
            "psql and pg_restore have disconnected."
        )


def _refuse_obstacles() -> None:
    sources = (source for feed in registry.values() for source in feed.sources)
    tables = [it for source in sources for it in declared_captures(source).values()]
    for obstacle in chain(obstacles.in_settings(tables), obstacles.in_database(tables)):
        raise CommandError(obstacle)


@transaction.atomic
def _take_charge() -> None:
    for head in epochs.lock_heads():
        if feed := registry.get(head.feed):
            noticing.drop_outdated(head, feed)
            deploys.install(head, feed)
    Audit.request(*(name for name, feed in registry.items() if feed.snapshot))


@transaction.atomic
def _create_heads(*, in_charge: bool) -> None:
    if new := registry.keys() - set(Head.objects.values_list("feed", flat=True)):
        # On a new database, a second host waits here for the first one's heads and epoch.
        heads = [_head_of(registry[name]) if in_charge else Head(name) for name in sorted(new)]
        Head.objects.bulk_create(heads, ignore_conflicts=True)
        # Delete leftovers: `flush` may empty the outbox before the tables whose triggers fill it.
        for model in (OutboxRow, Description, SnapshotEntry):
            model.objects.filter(feed__in=new).delete()
    if not Epoch.objects.exists():
        Epoch.objects.create(
            started_at=timezone.now(),
            started_by="migrate",
            reason="The feeds were installed.",
            serves_test_events=conf.SERVE_TEST_EVENTS,
        )


def _head_of(feed: Feed) -> Head:
    """As the later steps would make it, which saves them many statements after each flush."""
    snapshot = Snapshot.FILLING if feed.snapshot else Snapshot.OFF
    return Head(feed.name, snapshot=snapshot, **deploys.first_values(feed))
