"""`manage.py` and the `feedsite` command."""

import atexit
import gc
import os
import sys
from importlib import import_module
from importlib.metadata import version

from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, execute_from_command_line, load_command_class
from django.db import Error, connection

from changes.utils.exit_signals import exit_on_signals
from feedsite.ops.database import timeouts
from feedsite.ops.database.outages import is_outage

# These read another node, so they need no settings, data folder or database.
CLIENT_COMMANDS = ("follow", "mirror", "resolve", "sync-bundles")


def main() -> None:
    # Collecting at the exit, and while Django loads, took a third of a short command's time.
    atexit.register(gc.freeze)
    exit_on_signals()
    command = sys.argv[1] if sys.argv[1:] else ""
    if command in ("version", "--version"):
        print(version("feedsite"))
    elif command in CLIENT_COMMANDS:
        os.environ.pop("DJANGO_SETTINGS_MODULE", None)
        load_command_class("feedsite", command).run_from_argv(sys.argv)
    else:
        if command == "upkeep":
            timeouts.enable()
        gc.set_threshold(20_000)
        _manage()


def _manage() -> None:
    # Not setdefault: a shell that works on another Django project must not redirect this one.
    os.environ["DJANGO_SETTINGS_MODULE"] = "feedsite.settings"
    try:
        import_module("feedsite.settings")
        execute_from_command_line()
    except (ImproperlyConfigured, CommandError) as error:
        sys.exit(str(error))
    except Error as error:
        if not is_outage(error):
            raise
        name, cause = connection.settings_dict["NAME"], " ".join(str(error).split())
        sys.exit(f"The database {name} (see DATABASE_URL) is not usable: {cause}")
