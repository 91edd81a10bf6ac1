from typing import Any

from changes.feeds import registry
from changes.install import table_check
from changes.log import audits, due_work
from changes.log.pruning import prune
from changes.management.base import Command as BaseCommand
from changes.management.progress import progress

# Short enough for cron to start the command every minute.
AUDIT_SECONDS = 30


class Command(BaseCommand):
    help = "For cron: number waiting writes, delete expired events, and heal as upkeep does."
    is_background = True

    def handle(self, **options: Any) -> None:
        for feed in registry.values():
            due_work.try_to_run(feed)
            total = 0
            with progress(f"Pruning {feed.name}") as advance:
                for count in prune(feed):
                    total += count
                    advance(count)
            if feed.retention:
                self.stdout.write(f"{feed.name}: deleted {total} expired events.")
        table_check.heal()
        audits.run_for(AUDIT_SECONDS)
