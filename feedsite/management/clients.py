"""What the commands that read another node have in common."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError

from changes.client import ClientError
from changes.client.commands import exit_status, run

__all__ = ["ClientCommand", "run"]


class ClientCommand(BaseCommand):
    requires_system_checks = ()

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except (ClientError, OSError) as error:
            raise CommandError(error, returncode=exit_status(error)) from None
