import sys
from contextlib import closing
from typing import IO, Any

from django.core.management.base import CommandParser

from changes.client.files import replacing
from changes.management.base import Command as BaseCommand
from changes.management.progress import progress
from notes.transfer.exporting import lines
from notes.utils.output import output_path


class Command(BaseCommand):
    help = "Write notes, reports and withdrawals as JSON Lines."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE", help="- is standard output")

    def handle(self, *, file: str, **options: Any) -> None:
        if file == "-":
            write(sys.stdout.buffer)
            return
        with replacing(output_path(file)) as draft, draft.open("wb") as out:
            count = write(out)
        self.stdout.write(f"Exported {count} records.")


def write(out: IO[bytes]) -> int:
    count = 0
    with progress("Exporting") as advance, closing(lines()) as records:
        for count, line in enumerate(records, 1):
            out.write(line)
            if count % 1000 == 0:
                advance(1000)
    out.flush()
    return count
