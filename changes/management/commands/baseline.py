from itertools import chain
from typing import Any

from django.core.management.base import CommandParser

from changes.errors import no_such_feed
from changes.feeds import registry
from changes.log.baseline import baseline
from changes.management.base import Command as BaseCommand
from changes.management.progress import progress


class Command(BaseCommand):
    help = "Append an event for each stored record that has none."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "feeds",
            nargs="*",
            metavar="FEED",
            help="default: feeds without retention, since elsewhere events are meant to expire",
        )

    def handle(self, *, feeds: list[str], **options: Any) -> None:
        if unknown := set(feeds) - set(registry):
            raise no_such_feed(unknown.pop(), registry)
        for name in feeds or [feed.name for feed in registry.values() if not feed.retention]:
            added = 0
            with progress(f"Reading the records of {name}") as advance:
                for read, appended in chain(*map(baseline, registry[name].sources)):
                    advance(read)
                    added += appended
            self.stdout.write(f"{name}: appended {added} events.")
