import re

from changes.errors import Refusal


def one_line(text: str, what: str, most: int = 1000) -> str:
    """Collapse an operator's text to one line that is safe for a database, a log and a terminal."""
    line = " ".join(text.split())
    if not line:
        raise Refusal(f"The {what} must not be empty.")
    if len(line) > most:
        raise Refusal(f"The {what} is over {most} characters long.")
    if re.search("[\0-\x1f\x7f-\x9f\ud800-\udfff]", line):
        raise Refusal(f"The {what} contains a control character, or is not UTF-8.")
    return line


def printable(text: str) -> str:
    """Escape control characters and lone surrogates, and keep the letters of any script."""
    if text.isprintable():
        return text
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def many(count: int, noun: str, *, or_more: bool = False) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}{' or more' * or_more}"
