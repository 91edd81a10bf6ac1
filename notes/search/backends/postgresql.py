"""One tsvector for each note, with a GIN index.

A lexeme is a token behind its block's number, so that a search of one block reads no other.
"""

from collections.abc import Sequence

import orjson

from changes.utils import sql
from notes.models import SearchBlock

ADD = """INSERT INTO notes_searchentry (note_id, lexemes)
    SELECT key::bigint, array_to_tsvector(string_to_array(value, ' ')) FROM json_each_text(%s)
    ON CONFLICT DO NOTHING"""
MATCHES = "SELECT array_agg(note_id) FROM notes_searchentry WHERE lexemes @@ %s::tsquery"
PURGE = """DELETE FROM notes_searchentry WHERE note_id = ANY (ARRAY(
    SELECT id FROM notes_note WHERE id BETWEEN %s AND %s AND is_withdrawn))"""
# Not TRUNCATE, which would wait for a dump, and needs a right that the site's role may lack.
CLEAR_SOME = """DELETE FROM notes_searchentry WHERE note_id = ANY (ARRAY(
    SELECT note_id FROM notes_searchentry ORDER BY note_id LIMIT 2000)) RETURNING 1"""


def add(block: SearchBlock, notes: dict[int, list[str]]) -> None:
    rows = {str(key): _lexemes(block, tokens, " ") for key, tokens in notes.items()}
    sql.run(ADD, [orjson.dumps(rows).decode()])


def matches(block: SearchBlock, tokens: Sequence[str]) -> list[int]:
    return sql.run(MATCHES, [_lexemes(block, tokens, " & ")])[0][0] or []


def purge(block: SearchBlock) -> bool:
    sql.run(PURGE, block.key_range)
    return True


def drop_generation(block: SearchBlock) -> None:
    """A block is never rebuilt here."""


def clear_some() -> bool:
    return bool(sql.run(CLEAR_SOME))


def _lexemes(block: SearchBlock, tokens: Sequence[str], separator: str) -> str:
    prefix = f"{block.number:x}"
    return prefix + f"{separator}{prefix}".join(tokens)
