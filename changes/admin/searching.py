"""Reads a search term as an operator has it: a name, an id, or a URL that holds one."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

MOST_CHARACTERS = 2048
MOST_PIECES = 4


class Term(NamedTuple):
    text: str
    # Each may be a whole id or name.
    pieces: list[str]
    # What to look for within names.
    core: str

    @property
    def is_url(self) -> bool:
        return self.text.startswith(("http://", "https://", "/"))


def read_term(text: str) -> Term:
    text = text.strip().strip("\"'<>")[:MOST_CHARACTERS]
    found = [it.replace("\0", "").removesuffix(".") for it in _pieces(text) if it][-MOST_PIECES:]
    pieces = {text, *found, *map(str.lower, found)}
    return Term(text, sorted(pieces - {""}), found[-1] if found else text)


def _pieces(text: str) -> list[str]:
    with suppress(ValueError):
        url = urlsplit(text)
        inside = [*map(unquote, url.path.split("/")), *dict(parse_qsl(url.query)).values()]
        if url.scheme in ("http", "https", "") and (url.netloc or text[:1] == "/") and any(inside):
            return inside
        if url.hostname:
            return [url.hostname]
    return [text]
