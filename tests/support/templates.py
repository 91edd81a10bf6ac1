"""Nodes that begin as copies of a migrated one. Migrating each took a fifth of the tests' time."""

import secrets
import shutil
from contextlib import contextmanager

from tests.support.databases import new_database
from tests.support.environment import POSTGRES_URL
from tests.support.node import COPIED_PASSWORD, Node

PREPARE = f"""
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
call_command("migrate", verbosity=0)
User.objects.create_superuser("admin", password={COPIED_PASSWORD!r})
connection.close()
"""


@contextmanager
def template(folder):
    with new_database(POSTGRES_URL) as url:
        (node := Node(folder, url)).python(PREPARE)
        yield node


@contextmanager
def copy_of(original, folder, **variables):
    with new_database(POSTGRES_URL, original.variables["DATABASE_URL"]) as url:
        node = Node(folder, url, **variables)
        node.data.mkdir(mode=0o700)
        if not url:
            shutil.copy(original.sqlite_file, node.sqlite_file)
        # A database is known by its first epoch.
        node.sql(f"UPDATE changes_epoch SET token = '{secrets.token_hex(8)}', lineage = ''")
        yield node
