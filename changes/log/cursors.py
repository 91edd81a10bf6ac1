"""A cursor's text: base64url of `e<epoch>.s<position>`, then a label for its feed and scope."""

import base64
import re
from typing import NamedTuple

from changes.errors import Refusal

MAX_LENGTH = 96
FORMAT = re.compile(rb"e([0-9a-f]{16})\.s(0|[1-9][0-9]*)((?:\.[a-z][0-9a-f]+)*)")
# Far past any head, and still a number that both databases take.
MAX_POSITION = 2**63 - 1


class Cursor(NamedTuple):
    epoch: str
    position: int


def encode(cursor: Cursor, label: str = "") -> str:
    return _base64(f"e{cursor.epoch}.s{cursor.position}{label}".encode())


def decode(text: str) -> tuple[Cursor, str]:
    """The cursor and its label. Only the exact text that `encode` gives is accepted."""
    try:
        raw = base64.urlsafe_b64decode(text[:MAX_LENGTH] + "==")
    except ValueError:
        raise invalid() from None
    match = FORMAT.fullmatch(raw)
    if not match or _base64(raw) != text:
        raise invalid()
    return Cursor(match[1].decode(), min(int(match[2]), MAX_POSITION)), match[3].decode()


def invalid() -> Refusal:
    return Refusal(
        "This is not a cursor of this feed. Send next_cursor exactly as you received it.",
        code="invalid_cursor",
    )


def _base64(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()
