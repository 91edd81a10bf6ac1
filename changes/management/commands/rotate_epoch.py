from typing import Any

from django.core.management.base import CommandParser

from changes.management.base import Command as BaseCommand
from changes.management.base import add_no_input, confirm, operator_name
from changes.recovery import epochs, witness
from changes.subscriptions import status
from changes.subscriptions.lag import lags_of


class Command(BaseCommand):
    help = "Start a new epoch. Readers' cursors get 410, and the events stay."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--reason", required=True, help="kept in the epoch history")
        parser.add_argument("--feed", default="", metavar="NAME", help="default: every feed")
        add_no_input(parser)

    def handle(self, *, reason: str, feed: str, no_input: bool, **options: Any) -> None:
        if not no_input:
            for lag in lags_of(status.of_feeds(feed)):
                line = f"The {lag.row.kind} {lag.row}: {status.after_a_new_epoch(lag)}"
                self.stderr.write(line, style_func=str)
            confirm(f"Every reader of {feed or 'every feed'} will get 410 and have to resync.")
        epoch = epochs.rotate(by=operator_name(), reason=reason, feed=feed)
        # Save the epoch in the state folder, or with no server a restore could go unnoticed.
        witness.check()
        self.stdout.write(f"The epoch is now {epoch.token}.")
