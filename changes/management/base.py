"""A base for commands whose expected failures are one line and exit status 1."""

import gc
import getpass
import os
import sys
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connection

from changes.errors import Refusal
from changes.models import Head


class Command(BaseCommand):
    needs_tables = True

    def execute(self, *args: Any, **options: Any) -> Any:
        if self.needs_tables and Head._meta.db_table not in connection.introspection.table_names():
            raise CommandError("The database has no tables yet. Run the migrate command first.")
        # At the default of 700, the collector rescans each chunk of bulk work many times over.
        gc.set_threshold(20_000)
        try:
            return super().execute(*args, **options)
        except (Refusal, OSError) as error:
            raise CommandError(error) from None


def add_no_input(parser: CommandParser) -> None:
    parser.add_argument("--no-input", "--noinput", action="store_true", help="do not ask first")


def confirm(question: str) -> None:
    print(f"{question} Type 'yes' to go on: ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() != "yes":
        raise Refusal("Not confirmed, so nothing changed. Scripts can pass --no-input.")


def operator_name() -> str:
    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        name = f"uid {os.getuid()}"
    return f"{name[:100]} (command line)"
