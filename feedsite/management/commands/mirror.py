from typing import Any

from django.core.management.base import CommandParser

from changes.management.progress import progress
from feedsite.client import mirror
from feedsite.management.clients import ClientCommand, add_headers, headers_of


class Command(ClientCommand):
    help = "Keep a SQLite file equal to the notes board, or to a snapshot feed."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "url", metavar="URL", help="/changes or a snapshot feed, with any scope"
        )
        parser.add_argument("file", metavar="FILE")
        parser.add_argument("--once", action="store_true", help="stop when caught up")
        add_headers(parser)

    def handle(self, *, url: str, file: str, once: bool, **options: Any) -> None:
        headers = headers_of(options)
        with progress("Events mirrored") as advance:
            mirror(url, file, once=once, headers=headers, on_page=lambda it: advance(len(it)))
