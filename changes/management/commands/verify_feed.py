from typing import Any

from django.core.management.base import CommandParser
from django.db import DEFAULT_DB_ALIAS

from changes.errors import Refusal
from changes.feeds import registry
from changes.install import after_migrate, drift, trigger_setup, unmigrated_apps
from changes.log import noticing, numbering, outages, repairs, retries
from changes.log.verification import problems
from changes.management.base import Command as BaseCommand
from changes.management.base import operator_name
from changes.management.progress import progress
from changes.models import Event, Head, HeldRecord
from changes.pipeline import deploys

SHOWN = 100


class Command(BaseCommand):
    help = "Exit 1 if records, events, scopes and heads disagree, or a record is held."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--repair",
            action="store_true",
            help="first append the events that bring readers level with the tables",
        )
        parser.add_argument(
            "--give-up",
            action="store_true",
            help="first tell readers of every held record: by a deletion, or by a new epoch",
        )

    def handle(self, *, repair: bool, give_up: bool, **options: Any) -> None:
        if repair:
            self.repair()
        if give_up:
            self.give_up()
        if trigger_setup.is_installed():
            # A source that awaits a repair is compared record by record.
            drift.note_changes()
        count = 0
        with progress("Verifying") as advance:
            for count, problem in enumerate(problems(advance), 1):
                if count <= SHOWN:
                    self.stdout.write(problem)
        for feed in registry.values():
            noticing.save_and_follow(feed)
            for advice in noticing.advice(feed):
                self.stdout.write(f"{feed.name}: {advice.source}: {advice.text}")
        if count:
            raise Refusal(f"Problems found: {count}.")
        self.stdout.write("Records, events, scopes and heads agree.")

    def give_up(self) -> None:
        for feed in registry.values():
            numbering.number_all(feed)
            # The outage may have ended since their last retry.
            retries.retry_all(feed)
            count = outages.give_up(feed, HeldRecord.objects.all(), operator_name())
            self.stdout.write(f"{feed.name}: gave up on {count} held records.")

    def repair(self) -> None:
        if unmigrated_apps():
            raise Refusal("Some migrations are not applied. Run migrate first.")
        for feed in registry.values():
            head = Head.objects.filter(feed=feed.name).first()
            if reason := head and deploys.why_outdated(head, feed):
                raise Refusal(f"This code cannot repair the feed {feed.name}. {reason}")
        starts = dict(Head.objects.values_list("feed", "position"))
        after_migrate(DEFAULT_DB_ALIAS)
        for feed in registry.values():
            with progress(f"Repairing {feed.name}") as advance:
                for source in feed.sources:
                    repairs.repair(source, advance)
            added = Event.objects.filter(feed=feed.name, position__gt=starts.get(feed.name, 0))
            self.stdout.write(f"{feed.name}: {added.count()} events were appended meanwhile.")
