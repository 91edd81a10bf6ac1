"""Parses an operator's search term: words, an id, or a URL that holds an id."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from django.db.models import F, Lookup, Q

MOST_CHARACTERS = 2048
MOST_PIECES = 4
MOST_WORDS = 8
# The last code point that has upper and lower case.
LAST_CASED = 0x1E943
URL_WITH_PATH = re.compile(r"https?://[^/?]*[/?]+[^/?]", re.IGNORECASE)


class Term(NamedTuple):
    text: str
    # The parts of the text that may be a whole id or name.
    pieces: list[str]
    # What to look for within names.
    core: str

    @property
    def is_url(self) -> bool:
        return self.text.startswith(("http://", "https://", "/"))

    def found_in(self, fields: Sequence[str]) -> Q:
        """Match rows that have each word of `core` in one of `fields`, ignoring case."""
        words = self.core.split(maxsplit=MOST_WORDS - 1)
        return Q(*[Q(*[_contains(it, word) for it in fields], _connector=Q.OR) for word in words])


def read_term(text: str) -> Term:
    text = text.strip().strip("\"'<>")[:MOST_CHARACTERS]
    found = [it.replace("\0", "").removesuffix(".") for it in _pieces(text) if it][-MOST_PIECES:]
    pieces = {text, *found, *map(str.lower, found)}
    # The end of a URL's path may be an id, but it is no word to look for.
    is_whole = not found or URL_WITH_PATH.match(text)
    return Term(text, sorted(pieces - {""}), text if is_whole else found[-1])


def _pieces(text: str) -> list[str]:
    with suppress(ValueError):
        url = urlsplit(text)
        inside = [*map(unquote, url.path.split("/")), *dict(parse_qsl(url.query)).values()]
        if url.scheme in ("http", "https", "") and (url.netloc or text[:1] == "/") and any(inside):
            return inside
        if url.hostname:
            return [url.hostname]
    return [text]


def _contains(field: str, word: str) -> Q:
    return Q((f"{field}__icontains", word) if word.isascii() else AnyCase(F(field), word))


class AnyCase(Lookup):
    """`icontains` for any letter. Django's folds only ASCII on SQLite and in the C locale."""

    prepare_rhs = False

    def as_sqlite(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        # In a GLOB pattern, *, ? and [ are literal only inside brackets.
        parts = [f"[{it}]" if it[1:] or it in "*?[" else it for it in map(_cases, self.rhs)]
        return f"{column} GLOB %s", (*params, f"*{''.join(parts)}*")

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        parts = [f"[{it}]" if it[1:] else re.escape(it) for it in map(_cases, self.rhs)]
        return f"{column}::text ~ %s", (*params, "".join(parts))


def _cases(character: str) -> str:
    return _by_folded_case().get(character.casefold(), character)


@cache
def _by_folded_case() -> dict[str, str]:
    letters = defaultdict[str, str](str)
    for character in map(chr, range(LAST_CASED + 1)):
        if character.lower() != character.upper():
            letters[character.casefold()] += character
    return letters
