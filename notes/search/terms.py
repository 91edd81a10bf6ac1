"""Turns notes and queries into tokens, so that both databases find the same notes.

A term is a word, a link or the value of a filter. Its token is a digest, which has a fixed length,
holds no operator, and keeps the text itself out of the index.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, chain, islice
from operator import add
from typing import Any

import orjson

from changes.views.parameters import invalid
from notes.models import LINKS

MOST_CHARACTERS, MOST_WORDS = 200, 12
# A tsvector holds 1 MB. The words of the largest note that can be posted give fewer.
MOST_TERMS = 60_000
# How many parts of a link's path are told apart.
LINK_DEPTH = 8
# The columns that `of_note` reads.
COLUMNS = ("pk", "title", "body", "sources", "topic_key", "account", "kind", *LINKS)

# Thai and Lao, Myanmar, Khmer, kana, Han and Hangul, in which a space does not end each word.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff"
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff\uac00-\ud7a3"
)
RUN = re.compile(f"([{UNSPACED}]+)")
ASCII_WORD = re.compile("[a-z0-9]+")
# The soft hyphen, joiners, direction marks and variation selectors.
INVISIBLE = re.compile("[\xad\u200c-\u200f\u2060\ufe00-\ufe0f\ufeff\U000e0100-\U000e01ef]")
LINK = re.compile(r"https?://([^\s<>\"'`()\[\]#]+)", re.IGNORECASE)


def of_note(note: dict[str, Any]) -> list[str]:
    text = f"{note['title']}\n{note['body']}"
    filters = [("thread", note[name]) for name in ("pk", *LINKS)]
    filters += [(name, note[name]) for name in ("topic_key", "account", "kind")]
    terms = _of_filters(filters)
    for word in dict.fromkeys(_words(text)):
        terms += [*word, *_pairs(word)] if RUN.match(word) else [word]
    for source in (text, *orjson.loads(note["sources"] or "[]")):
        terms += chain.from_iterable(map(_link_prefixes, LINK.findall(source)))
    return _tokens(islice(dict.fromkeys(terms), MOST_TERMS))


def of_query(text: str, **filters: object) -> list[str]:
    """Empty if the text has no word. Raises a Refusal if it is over a limit.

    The filters are `topic_key`, `kind`, and the primary keys `account` and `thread`.
    """
    if len(text) > MOST_CHARACTERS:
        raise invalid(f"A search (q) may have at most {MOST_CHARACTERS} characters.")
    words = dict.fromkeys(_words(text))
    if len(words) > MOST_WORDS:
        raise invalid(f"A search (q) may have at most {MOST_WORDS} words.")
    parts = (_pairs(word) if word[1:] and RUN.match(word) else [word] for word in words)
    terms = [*dict.fromkeys(chain.from_iterable(parts))]
    return _tokens(terms + _of_filters(filters.items())) if terms else []


def of_link(url: str) -> list[str]:
    """For notes that have this link, or one below it. Empty if it is no link."""
    link = LINK.match(url)
    return _tokens(_link_prefixes(link[1])[-1:]) if link else []


def _of_filters(filters: Iterable[tuple[str, object]]) -> list[str]:
    """The space keeps these apart from words."""
    return [f"{name} {value}" for name, value in filters if value]


def _tokens(terms: Iterable[str]) -> list[str]:
    return [hashlib.blake2b(term.encode(), digest_size=6).hexdigest() for term in terms]


def _words(text: str) -> Iterable[str]:
    """Runs of letters, digits and marks, with their case folded."""
    if text.isascii():
        return ASCII_WORD.findall(text.lower())
    # Case folding can undo the normal form, so normalize on both sides of it.
    folded = unicodedata.normalize("NFKC", INVISIBLE.sub("", text)).casefold()
    # Folding the Turkish İ leaves its dot behind.
    folded = unicodedata.normalize("NFKC", folded.replace("i\u0307", "i"))
    words = _word_pattern().findall(folded.replace("_", " "))
    return [part for word in words for part in RUN.split(word) if part]


@cache
def _word_pattern() -> re.Pattern[str]:
    """`\\w` lacks combining marks, so it would cut a Hindi word at each vowel."""
    marks = (it for it in map(chr, range(0x20000)) if unicodedata.category(it)[0] == "M")
    return re.compile(rf"\w[\w{''.join(marks)}]*")


def _pairs(run: str) -> Iterator[str]:
    return map(add, run, run[1:])


def _link_prefixes(link: str) -> list[str]:
    """The terms of a link without its scheme: its host, each longer path, and then its query."""
    path, _, query = link.rstrip(".,;:!?*").casefold().partition("?")
    parts = path.rstrip("/").split("/", LINK_DEPTH)
    prefixes = list(accumulate(parts, "{}/{}".format))
    return [f"link {it}" for it in prefixes + [f"{prefixes[-1]}?{query}"] * bool(query)]
