from typing import Any

from django.core.management.base import CommandParser

from changes.errors import no_such_feed
from changes.feeds import registry
from changes.log import erasure
from changes.management.base import Command as BaseCommand
from changes.recovery import witness


class Command(BaseCommand):
    help = "Erase the data and subject of a deleted or hidden record from all its events."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("feed", metavar="FEED")
        parser.add_argument("model", metavar="APP.MODEL")
        parser.add_argument("key", metavar="KEY", help="its primary key, or that of track(key=)")

    def handle(self, *, feed: str, model: str, key: str, **options: Any) -> None:
        if feed not in registry:
            raise no_such_feed(feed, registry)
        record = erasure.record_of(registry[feed], erasure.label_of(model), key)
        count = erasure.forget_record(record)
        if total := record.events().count():
            self.stdout.write(f"{feed}: erased {count} of the {total} events of {record}.")
        else:
            self.stdout.write(
                f"{feed}: found no event of {record}, so check the key. It is noted as forgotten,"
                " in case a restore brings it back."
            )
        if others := erasure.other_feeds(record):
            self.stdout.write(f"These feeds have events of it too: {', '.join(others)}.")
        if warning := witness.why_takebacks_may_be_lost():
            self.stderr.write(warning, self.style.WARNING)
