"""`manage.py` and the `feedsite` command."""

import os
import sys
from importlib import import_module

from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line, load_command_class
from django.db import OperationalError

# These read another node, so they need no settings, data folder or database.
CLIENT_COMMANDS = ("follow", "resolve")


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in CLIENT_COMMANDS:
        os.environ.pop("DJANGO_SETTINGS_MODULE", None)
        load_command_class("feedsite", sys.argv[1]).run_from_argv(sys.argv)
        return
    # Not setdefault: a shell that works on another Django project must not redirect this one.
    os.environ["DJANGO_SETTINGS_MODULE"] = "feedsite.settings"
    try:
        import_module("feedsite.settings")
        execute_from_command_line()
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    except OperationalError as error:
        sys.exit(f"The database (DATABASE_URL) is not usable: {' '.join(str(error).split())}")
