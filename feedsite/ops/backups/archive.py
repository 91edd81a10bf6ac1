"""The backup file."""

import itertools
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from django.apps.registry import Apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model

from changes.capture import outbox
from changes.client import files
from changes.errors import Refusal
from changes.models import OutboxRow
from changes.utils.chunks import Advance, chunks
from notes.utils import bulk

APPLICATION_ID = int.from_bytes(b"FDST")
# Rows may be large, so fewer are held at once than elsewhere.
COPY_CHUNK = 250
# A restore must not revive a session that was logged out. The search index is built again.
NOT_COPIED = ("sessions.Session", "notes.SearchIndex", "notes.SearchBlock")

_numbers = itertools.count()


@contextmanager
def attached(path: Path) -> Iterator[str]:
    """A database alias for the file, which is always a draft and needs no journal."""
    alias = f"backup{next(_numbers)}"
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": path,
        "OPTIONS": {"init_command": "PRAGMA journal_mode=MEMORY; PRAGMA synchronous=OFF"},
    }
    configured = connections.configure_settings({DEFAULT_DB_ALIAS: database})
    connections.settings[alias] = configured[DEFAULT_DB_ALIAS]
    try:
        yield alias
    finally:
        connections[alias].close()
        del connections[alias], connections.settings[alias]


@contextmanager
def opened(path: Path) -> Iterator[str]:
    """An alias for a checked copy of the backup, migrated to this release."""
    sweep()
    with path.open("rb") as file:
        header = file.read(100)
    if not header.startswith(b"SQLite format 3\0") or header[68:72] != APPLICATION_ID.to_bytes(4):
        raise Refusal(
            f"{path.name!r} was not made by the backup command. See docs/site/runbook.md."
        )
    with files.draft_folder(settings.DATA_DIR, "restoring") as folder:
        copy = shutil.copyfile(path, Path(folder, "backup"))
        if damage := _damage(copy):
            raise Refusal(
                f"{path.name!r} is damaged or cut short: {' '.join(damage.split())[:200]}"
            )
        with attached(copy) as alias:
            executor = MigrationExecutor(connections[alias])
            _refuse_unknown_migrations(executor, repr(path.name))
            executor.migrate(executor.loader.graph.leaf_nodes())
            yield alias


def sweep() -> None:
    """A restore that was killed leaves a whole copy of the database behind."""
    files.sweep(settings.DATA_DIR)
    # As format 1 named them.
    for folder in settings.DATA_DIR.glob("restoring-*"):
        shutil.rmtree(folder, ignore_errors=True)
    for file in settings.DATA_DIR.glob(".replaced-*"):
        if file.is_file():
            file.unlink(missing_ok=True)


def create_like_live(alias: str) -> Apps:
    """Give an empty file the live database's tables, even if that awaits migrations."""
    live = MigrationExecutor(connections[DEFAULT_DB_ALIAS])
    _refuse_unknown_migrations(live, "The database")
    graph = live.loader.graph.node_map
    applied = {graph[key] for key in live.loader.applied_migrations if key in graph}
    latest = sorted(node.key for node in applied if not node.children & applied)
    connections[alias].cursor().execute(f"PRAGMA application_id = {APPLICATION_ID}")
    executor = MigrationExecutor(connections[alias])
    return executor.migrate(latest).apps


def tables(apps: Apps) -> list[type[Model]]:
    models = apps.get_models(include_auto_created=True)
    return [model for model in models if not model._meta.proxy]


def copy_rows(apps: Apps, source: str, target: str, advance: Advance) -> None:
    for model in tables(apps):
        if model._meta.label not in NOT_COPIED:
            rows = model._base_manager.using(source).order_by().values_list(*bulk.attributes(model))
            if model._meta.db_table == OutboxRow._meta.db_table:
                rows = outbox.portable(rows)
            for chunk in chunks(rows.iterator(COPY_CHUNK), COPY_CHUNK):
                bulk.insert_values(model, chunk, target)
                advance(len(chunk))


def _damage(path: Path) -> str | None:
    try:
        with closing(sqlite3.connect(path)) as file:
            [(size,)] = file.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            )
            if size != path.stat().st_size:
                return f"it should be {size} bytes long."
            if (verdict := file.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                return str(verdict)
            if broken := file.execute("PRAGMA foreign_key_check").fetchone():
                return f"a row of {broken[0]} refers to one that is missing."
            if not file.execute("SELECT 1 FROM changes_epoch").fetchone():
                return "it has no epoch."
    except sqlite3.DatabaseError as error:
        return str(error)
    return None


def _refuse_unknown_migrations(executor: MigrationExecutor, what: str) -> None:
    if (
        unknown := executor.loader.applied_migrations.keys()
        - executor.loader.disk_migrations.keys()
    ):
        raise Refusal(f"{what} is from a later release ({'.'.join(min(unknown))}). Upgrade first.")
