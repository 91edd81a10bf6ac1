from typing import Any

from changes.feeds import registry
from changes.log.pruning import prune
from changes.management.base import Command as BaseCommand
from changes.management.progress import progress


class Command(BaseCommand):
    help = "Number waiting writes, and delete the events that retention no longer serves."

    def handle(self, **options: Any) -> None:
        for feed in registry.values():
            total = 0
            with progress(f"Pruning {feed.name}") as advance:
                for count in prune(feed):
                    total += count
                    advance(count)
            if feed.retention:
                self.stdout.write(f"{feed.name}: deleted {total} expired events.")
