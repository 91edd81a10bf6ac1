from typing import Any

from django.core.management.base import CommandParser

from changes.client import commands
from feedsite.management.clients import ClientCommand


class Command(ClientCommand):
    help = commands.FOLLOW_HELP

    def add_arguments(self, parser: CommandParser) -> None:
        commands.add_follow_arguments(parser)

    def handle(self, **options: Any) -> None:
        commands.follow(options, self.stdout.write)
