from typing import Any

from django.core.management.base import CommandParser
from django.db import connection

from changes.management.base import Command as BaseCommand
from changes.management.progress import progress
from changes.models import Head
from feedsite.ops.backups.actions import back_up
from notes.utils.output import output_path


class Command(BaseCommand):
    help = "Write a consistent copy of everything, while the server keeps running."

    def has_tables(self) -> bool:
        # Those of an earlier release will do: a backup comes before an upgrade.
        return Head._meta.db_table in connection.introspection.table_names()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE")

    def handle(self, *, file: str, **options: Any) -> None:
        path = output_path(file)
        with progress("Copying rows") as advance:
            back_up(path, advance)
        self.stdout.write(f"Wrote {path}. It holds secrets: keep it private.")
