from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from changes.backends.base import Facts
from changes.capture.tables import Capture
from changes.client.files import place_of
from changes.utils.sql import run

IS_VIEW = "SELECT 1 FROM sqlite_master WHERE type = 'view' AND name = %s COLLATE NOCASE"


def version(tables: Sequence[str]) -> Hashable:
    return hash(tuple(run("SELECT sql FROM sqlite_master")))


def table_facts(captures: Sequence[Capture]) -> list[Facts]:
    """SQLite has no partitions, and keeps no history of its triggers."""
    return [Facts(tables={}, catalog="", losses=[]) for _ in captures]


def view_facts(capture: Capture) -> Facts | None:
    return Facts(view=None) if run(IS_VIEW, [capture.table.strip('"')]) else None


def may_hold_unseen_rows(capture: Capture, oid: str) -> bool:
    return True


def hides_rows(table: str) -> bool:
    return False


def is_in_tenant_schema(table: str) -> bool:
    return False


def identity() -> list[object]:
    # A database in memory has no file.
    if file := run("PRAGMA database_list")[0][2]:
        with suppress(FileNotFoundError):
            return place_of(Path(file))
    return [file]


def lineage() -> list[object]:
    """The file's inode."""
    return identity()[1:]
