import secrets
import sqlite3
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psycopg
from django.db import connection

from tests.support.environment import POSTGRES_URL


@contextmanager
def new_database(server_url, template_url=None):
    """The URL of a new database on that PostgreSQL server; None, meaning SQLite, without one."""
    if not server_url:
        yield None
        return
    name = f"test_node_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        template = f"TEMPLATE {urlsplit(template_url).path[1:]}" if template_url else ""
        admin.execute(f"CREATE DATABASE {name} {template}")
    try:
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    finally:
        with psycopg.connect(server_url, autocommit=True) as admin:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def another_connection():
    """To the test database, in autocommit mode. Django knows nothing of it."""
    name = connection.settings_dict["NAME"]
    if POSTGRES_URL:
        other = psycopg.connect(POSTGRES_URL, dbname=name, autocommit=True)
    else:
        other = sqlite3.connect(name, timeout=30, isolation_level=None)
        other.execute("PRAGMA foreign_keys = on")
    return closing(other)


def another_program(statement):
    with another_connection() as other, connection.wrap_database_errors:
        other.execute(statement)
