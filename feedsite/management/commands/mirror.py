from typing import Any

from django.core.management.base import CommandParser

from changes.client import commands
from changes.management.progress import progress
from feedsite.client.board import FORMATS
from feedsite.management.clients import ClientCommand


class Command(ClientCommand):
    help = commands.MIRROR_HELP

    def add_arguments(self, parser: CommandParser) -> None:
        commands.add_mirror_arguments(parser)

    def handle(self, **options: Any) -> None:
        commands.mirror(options, self.stdout.write, progress, FORMATS)
