"""What `migrate` does for feeds."""

from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.utils import timezone

from changes import guard
from changes.conf import conf
from changes.feeds import registry
from changes.models import Epoch, Head, Rewrite
from changes.recovery import epochs
from changes.tracking.baseline import baseline


def before_migrate(**kwargs: Any) -> None:
    guard.permits.migrating = True


def after_migrate(using: str, **kwargs: Any) -> None:
    guard.permits.migrating = False
    if (
        using != DEFAULT_DB_ALIAS
        or Head._meta.db_table not in connection.introspection.table_names()
    ):
        return

    with transaction.atomic():
        # On a new database, a second host waits here for the first one's heads and epoch.
        Head.objects.bulk_create([Head(feed=name) for name in registry], ignore_conflicts=True)
        if not Epoch.objects.exists():
            Epoch.objects.create(
                started_at=timezone.now(),
                started_by="migrate",
                reason="The feeds were installed.",
                serves_test_events=conf.SERVE_TEST_EVENTS,
            )
        elif rewritten := set(Rewrite.objects.values_list("label", flat=True)):
            labels = ", ".join(sorted(rewritten))
            epochs.rotate(by="migrate", reason=f"A migration changed {labels} without events.")
            stale = [f.name for f in registry.values() if rewritten & {s.label for s in f.sources}]
            Head.objects.filter(feed__in=stale).update(baselined=False)
        Rewrite.objects.all().delete()

    heads = Head.objects.filter(feed__in=list(registry), baselined=False)
    if heads and _fully_migrated():
        for head in heads:
            for _ in baseline(registry[head.feed]):
                pass
            Head.objects.filter(pk=head.pk).update(baselined=True)


def _fully_migrated() -> bool:
    """A baseline reads records through today's models, which need today's tables."""
    executor = MigrationExecutor(connection)
    return not executor.migration_plan(executor.loader.graph.leaf_nodes())
