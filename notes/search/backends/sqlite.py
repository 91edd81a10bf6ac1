"""One FTS5 table for each block.

Before SQLite 3.42, deleting a row leaves its tokens in the file until the whole table has been
rewritten. So a withdrawal has one small table rebuilt, and `secure_delete` wipes the old one.
"""

from collections.abc import Sequence

from django.db import connection

from changes.utils import sql
from notes.models import SearchBlock

CREATE = """CREATE VIRTUAL TABLE IF NOT EXISTS {}
    USING fts5(tokens, content='', detail=none, columnsize=0, tokenize=ascii)"""
# FTS5's own tables have a further suffix, and go with these.
TABLES = """SELECT name FROM sqlite_master
    WHERE type = 'table' AND name GLOB 'notes_search_*[0-9]' LIMIT 2"""


def add(block: SearchBlock, notes: dict[int, list[str]]) -> None:
    sql.run(CREATE.format(table := _table(block, block.generation + block.is_rebuilding)))
    rows = [(key, " ".join(tokens)) for key, tokens in notes.items()]
    with connection.cursor() as cursor:
        cursor.executemany(f"INSERT INTO {table} (rowid, tokens) VALUES (%s, %s)", rows)


def matches(block: SearchBlock, tokens: Sequence[str]) -> list[int]:
    table = _table(block, block.generation)
    query = f"SELECT rowid FROM {table} WHERE {table} MATCH %s"
    return [key for (key,) in sql.run(query, [" ".join(tokens)])]


def purge(block: SearchBlock) -> bool:
    return False


def drop_generation(block: SearchBlock) -> None:
    sql.run(f"DROP TABLE IF EXISTS {_table(block, block.generation)}")


def clear_some() -> bool:
    if tables := sql.run(TABLES):
        sql.run(f"DROP TABLE {tables[0][0]}")
    return bool(tables[1:])


def _table(block: SearchBlock, generation: int) -> str:
    return f"notes_search_{block.number}_{generation}"
