from pathlib import Path
from typing import Any

from django.core.management import call_command
from django.core.management.base import CommandParser

from changes.management.base import Command as BaseCommand
from changes.management.base import add_no_input, confirm, operator_name
from changes.management.progress import progress
from feedsite.ops.backups import archive
from feedsite.ops.backups.actions import restore
from feedsite.ops.backups.undone import undone_by


class Command(BaseCommand):
    help = "Replace the database with a backup, and start a new epoch."
    needs_tables = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE")
        add_no_input(parser)

    def handle(self, *, file: str, no_input: bool, **options: Any) -> None:
        path = Path(file)
        with archive.opened(path) as backup:
            call_command("migrate", verbosity=0)
            for step in undone_by(backup):
                self.stdout.write(f"This undoes the {step}.")
            if not no_input:
                confirm("Everything stored since this backup will be replaced.")
            with progress("Copying rows") as advance:
                epoch, kept = restore(backup, by=operator_name(), name=path.name, advance=advance)
        self.stdout.write(f"Restored. The epoch is now {epoch.token}.")
        self.stdout.write(f"What it replaced is in {kept}")
