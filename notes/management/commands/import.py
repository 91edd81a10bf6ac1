import sys
from contextlib import closing
from typing import Any

from django.core.management import call_command
from django.core.management.base import CommandParser

from changes.management.base import Command as BaseCommand
from changes.management.progress import progress
from notes.transfer import importing
from notes.transfer.spool import Spool


class Command(BaseCommand):
    help = "Store the notes, reports and withdrawals of an export. It is safe to repeat."
    needs_tables = False

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE", help="- is standard input")

    def handle(self, *, file: str, **options: Any) -> None:
        source = sys.stdin.fileno() if file == "-" else file
        with open(source, "rb") as lines, closing(Spool()) as spool:  # noqa: PTH123
            # Rebuilding a node starts from an empty database.
            call_command("migrate", verbosity=0)
            with progress("Checking lines") as advance:
                count = importing.check(lines, spool, advance)
            with progress("Storing", spool.size()) as advance:
                added = importing.store(spool, advance)
        new = ", ".join(f"{type}: {added[type]}" for type in ("notes", "reports", "withdrawals"))
        self.stdout.write(f"Records read: {count}. New {new}.")
