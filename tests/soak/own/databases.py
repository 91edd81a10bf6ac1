"""The project's database, as another program sees it."""

import sqlite3
import time
from contextlib import closing, suppress

import dj_database_url
import psycopg

from tests.support.postgres import cluster


class Locked(Exception):
    """A statement has waited for a lock for as long as it was allowed to."""


class SQLite:
    is_postgresql = False

    def __init__(self, folder):
        self.name, self.folder = str(folder / "db.sqlite3"), folder
        options = {"transaction_mode": "IMMEDIATE", "timeout": 30}
        options["init_command"] = "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF"
        self.settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": self.name}
        self.settings["OPTIONS"] = options

    def run(self, *statements, name=None, seconds=60):
        """In one transaction. Returns the rows of the last."""
        try:
            with closing(sqlite3.connect(name or self.name, timeout=seconds)) as db, db:
                if not statements[0].startswith("SELECT"):
                    db.execute("BEGIN IMMEDIATE")
                return [db.execute(statement).fetchall() for statement in statements][-1]
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise Locked from error
            raise

    def copy(self):
        """Returns the copy's name. It replaces the last one."""
        for file in self.folder.glob("copy.sqlite3*"):
            file.unlink()
        name = str(self.folder / "copy.sqlite3")
        with closing(sqlite3.connect(self.name, timeout=60)) as db:
            db.execute("VACUUM INTO ?", [name])
        return name


class PostgreSQL:
    is_postgresql = True

    def __init__(self, stack, is_pooled):
        self.server = stack.enter_context(cluster(settings=["deadlock_timeout=400ms"]))
        url = stack.enter_context(self.server.pooler()) if is_pooled else self.server.url
        self.settings = dj_database_url.parse(url, disable_server_side_cursors=is_pooled)

    def _url(self, name):
        return f"{self.server.url.rpartition('/')[0]}/{name or 'postgres'}"

    def run(self, *statements, name=None, seconds=120):
        """In one transaction. Returns the rows of the last."""
        options = f"-c lock_timeout={seconds}s"
        for attempts_left in reversed(range(20)):
            try:
                with psycopg.connect(self._url(name), autocommit=True, options=options) as db:
                    cursor = db.execute("; ".join(statements))
                    while cursor.nextset():
                        pass
                    return cursor.fetchall() if cursor.description else []
            except psycopg.errors.LockNotAvailable as error:
                raise Locked from error
            except psycopg.errors.DeadlockDetected:
                if not attempts_left:
                    raise
                time.sleep(0.05)

    def copy(self):
        """Returns the copy's name. It replaces the last one."""
        # A dump that meets a change of schema can fail, or hold half of a dropped function.
        for _ in range(5):
            with suppress(AssertionError):
                return self._copy()
        return self._copy()

    def _copy(self):
        self.run("DROP DATABASE IF EXISTS staging WITH (FORCE)")
        self.run("CREATE DATABASE staging")
        self.server.run("pg_dump", "-Fc", "-Z0", "--no-sync", "-f", "dump", self.server.url)
        self.server.run("pg_restore", "-1", "-d", self._url("staging"), "dump")
        return "staging"
