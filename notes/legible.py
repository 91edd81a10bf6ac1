"""Users' text as pages show it, with a readable stand-in for text that cannot be seen."""

import re
from unicodedata import category
from urllib.parse import quote

from notes.models import Account, Note

# Spaces, controls, format characters, and marks, which need a letter to stand on.
BLANK_CATEGORIES = {"Zs", "Zl", "Zp", "Cc", "Cf", "Mn", "Me"}
# The rest of Unicode's Default_Ignorable_Code_Point, then three symbols that are drawn blank.
OTHER_BLANKS = re.compile(
    "[\u115f\u1160\u2065\u3164\uffa0\ufff0-\ufff8\U000e0000-\U000e0fff\u2800\ufffc\U0001d159]"
)


def _is_blank(character: str) -> bool:
    return category(character) in BLANK_CATEGORIES or bool(OTHER_BLANKS.match(character))


def visible(text: str) -> str:
    """The text, or nothing if none of it can be seen."""
    return "" if all(map(_is_blank, set(text))) else text


def title_of(note: Note) -> str:
    return "A withdrawn note" if note.is_withdrawn else visible(note.title) or "Untitled note"


def topic_of(note: Note) -> str:
    return visible(note.topic) or "Unnamed topic"


def name_of(account: Account) -> str:
    return visible(account.label) or account.uid


def address(url: str) -> str:
    """Percent-encodes what cannot be seen, which could hide or reorder part of a URL."""
    blanks = filter(_is_blank, set(url))
    return url.translate({ord(character): quote(character) for character in blanks})
