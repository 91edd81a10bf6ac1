from pathlib import Path
from typing import Any

from django.core.management import call_command
from django.core.management.base import CommandParser
from django.db import DEFAULT_DB_ALIAS

from changes.management.base import Command as BaseCommand
from changes.management.base import add_no_input, confirm, operator_name
from changes.management.progress import progress
from changes.recovery import witness
from feedsite.ops.backups import archive
from feedsite.ops.backups.actions import restore
from feedsite.ops.backups.carry_over import CarryOver


class Command(BaseCommand):
    help = "Replace the database with a backup, and start a new epoch."
    needs_tables = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE")
        parser.add_argument(
            "--exact",
            action="store_true",
            help="also undo withdrawals, revocations and the like, if they were the damage",
        )
        add_no_input(parser)

    def handle(self, *, file: str, exact: bool, no_input: bool, **options: Any) -> None:
        path = Path(file)
        with archive.opened(path) as backup:
            call_command("migrate", verbosity=0)
            witness.check()
            listed = list(CarryOver(DEFAULT_DB_ALIAS, backup))
            for words in listed:
                self.stdout.write(f"This {'undoes' if exact else 'keeps'} the {words}.")
            if not no_input:
                confirm("Everything else stored since this backup will be replaced.")
            with progress("Copying rows") as advance:
                epoch, kept, carried = restore(
                    backup, by=operator_name(), name=path.name, exact=exact, advance=advance
                )
        for words in sorted(set(carried).difference(listed)):
            self.stdout.write(f"It also kept the {words}, which came meanwhile.")
        self.stdout.write(f"Restored. The epoch is now {epoch.token}.")
        self.stdout.write(f"What it replaced is in {kept}")
