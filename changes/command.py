"""A base for commands whose expected failures are one line and exit status 1."""

import gc
import getpass
import os
import sys
from pathlib import Path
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


def output_path(name: str) -> Path:
    """Where a command may write a file: never over the live database or a device."""
    path = Path(name).resolve()
    if path == Path(connection.settings_dict["NAME"]).resolve() and connection.vendor == "sqlite":
        raise Refusal(f"{name!r} is the live database. Choose another file.")
    if name == "-" or (path.exists() and not path.is_file()):
        raise Refusal(f"{name!r} is not a regular file. Name a file, not a pipe or a folder.")
    if not path.parent.is_dir():
        raise Refusal(f"The folder of {name!r} does not exist.")
    return path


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
