"""`manage.py` and the `feedsite` command."""

import os
import sys
from importlib import import_module

from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line
from django.db import OperationalError


def main() -> None:
    # Not setdefault: a shell that works on another Django project must not redirect this one.
    os.environ["DJANGO_SETTINGS_MODULE"] = "feedsite.settings"
    try:
        import_module("feedsite.settings")
        execute_from_command_line()
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    except OperationalError as error:
        sys.exit(f"The database (DATABASE_URL) is not usable: {' '.join(str(error).split())}")
