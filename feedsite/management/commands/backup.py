from typing import Any

from django.core.management.base import CommandParser

from changes.management.base import Command as BaseCommand
from changes.management.progress import progress
from feedsite.ops.backups.actions import back_up
from notes.utils.output import output_path


class Command(BaseCommand):
    help = "Write a consistent copy of everything, while the server keeps running."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE")

    def handle(self, *, file: str, **options: Any) -> None:
        path = output_path(file)
        with progress("Copying rows") as advance:
            back_up(path, advance)
        self.stdout.write(f"Wrote {path}. It holds secrets: keep it private.")
