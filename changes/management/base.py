"""A base for commands whose expected failures are one line and exit status 1."""

import gc
import getpass
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import OperationalError, connection

from changes import install
from changes.backends import is_supported
from changes.conf import conf
from changes.errors import Refusal
from changes.recovery import witness
from changes.utils.threads import in_background


class Command(BaseCommand):
    needs_tables = True
    # Whether it runs unattended, and so shares the background threads' pool and deadlines.
    is_background = False

    def run_from_argv(self, argv: list[str]) -> None:
        # With wrong settings, do without the pool, so that the system checks can name them.
        if not (self.is_background and is_supported(connection) and conf.has_valid_pool):
            return super().run_from_argv(argv)
        # The loaded project is never garbage, and each scan of it would pause deliveries.
        gc.freeze()
        try:
            with in_background():
                super().run_from_argv(argv)
        except OperationalError as error:
            sys.exit(f"Cannot use the database: {error}")

    def has_tables(self) -> bool:
        return install.is_migrated()

    def execute(self, *args: Any, **options: Any) -> Any:
        if self.needs_tables and not self.has_tables():
            raise CommandError("The database lacks this release's tables. Run the migrate command.")
        # At the default of 700, the collector rescans each chunk of bulk work many times over.
        gc.set_threshold(20_000)
        try:
            # Check for a restore, which no server may have noticed yet.
            if self.needs_tables and install.is_migrated():
                witness.check(remember=False)
            return super().execute(*args, **options)
        except (Refusal, OSError) as error:
            raise CommandError(error) from None


def add_verbs(
    parser: CommandParser, verbs: Mapping[str, Sequence[str]]
) -> Mapping[str, CommandParser]:
    """Add a subcommand for each verb. `verbs` gives its summary, then its arguments' names."""
    choice = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for verb, (summary, *arguments) in verbs.items():
        subparser = choice.add_parser(verb, help=summary, description=summary)
        # Make a usage error one line and exit status 1, like every other error.
        subparser.called_from_command_line = False
        for name in arguments:
            subparser.add_argument(name, metavar=name.upper())
    return choice.choices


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
