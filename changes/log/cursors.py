"""A cursor's text, which is base64url of one of three forms.

`e<epoch>.s<position><tag><label>` is for a feed with no label, and for an event with no tag.
`p` holds the same in fewer bytes, so that any label fits. `s` adds a place in a snapshot.
"""

import base64
import re
import secrets
import zlib
from typing import NamedTuple

from changes.errors import Refusal

MAX_LENGTH = 96
# Nearly 50 random bits.
TAG_DIGITS = 15
LABEL = rb"((?:\.[a-z][0-9a-f]+)*)"
SPELT = re.compile(rb"e([0-9a-f]{16})\.s(0|[1-9][0-9]*)" + LABEL)
PACKED = re.compile(rb"p(.{8})(.{8})(.{7})" + LABEL, re.DOTALL)
IN_SNAPSHOT = re.compile(rb"s(.{8})(.{8})(.{7})(.{8}).{4}" + LABEL, re.DOTALL)
# Far past any head, and still a number that both databases take.
MAX_POSITION = 2**63 - 1


class Cursor(NamedTuple):
    epoch: str
    position: int
    # A random number drawn when the event was numbered, so only a history with that commit has it.
    # Zero at the start of a feed, and for events of format 1.
    tag: int = 0
    # Within a snapshot, the last place read. `position` is then the head when the snapshot began.
    place: int | None = None


# The cursor before a snapshot's first page, when the head is not yet known.
SNAPSHOT = Cursor("", 0, 0, -MAX_POSITION)


def new_tags(count: int) -> list[int]:
    most = 10**TAG_DIGITS - 1
    return [1 + drawn % most for drawn in memoryview(secrets.token_bytes(8 * count)).cast("Q")]


def encode(cursor: Cursor, label: str = "") -> str:
    epoch, position, tag, place = cursor
    packed = bytes.fromhex(epoch) + position.to_bytes(8) + tag.to_bytes(7)
    if place is not None:
        packed += place.to_bytes(8, signed=True)
        # Add a checksum: no tag protects the place, and an altered place would skip records.
        return _base64(b"s" + packed + zlib.crc32(packed).to_bytes(4) + label.encode())
    if tag and label:
        return _base64(b"p" + packed + label.encode())
    digits = f"{tag:0{TAG_DIGITS}}" if tag else ""
    return _base64(f"e{epoch}.s{position}{digits}{label}".encode())


def decode(text: str) -> tuple[Cursor, str]:
    """The cursor and its label. Only the exact text that `encode` gives is accepted."""
    try:
        raw = base64.urlsafe_b64decode(text[:MAX_LENGTH] + "==")
    except ValueError:
        raise invalid() from None
    if match := IN_SNAPSHOT.fullmatch(raw):
        position, tag = min(int.from_bytes(match[2]), MAX_POSITION), int.from_bytes(match[3])
        cursor = Cursor(match[1].hex(), position, tag, int.from_bytes(match[4], signed=True))
        if encode(cursor, label := match[5].decode()) != text:
            raise invalid()
        return cursor, label
    if match := PACKED.fullmatch(raw):
        epoch, position, tag = match[1].hex(), int.from_bytes(match[2]), int.from_bytes(match[3])
    elif match := SPELT.fullmatch(raw):
        epoch, position, tag = match[1].decode(), int(match[2]), 0
        # A number this large is a position with its tag's digits after it.
        if position > MAX_POSITION:
            position, tag = divmod(position, 10**TAG_DIGITS)
            # Zero would match an untagged event, and -1 matches none.
            tag = tag or -1
    else:
        raise invalid()
    label = match.groups()[-1].decode()
    if _base64(raw) != text or (raw[:1] == b"p") != bool(tag and label):
        raise invalid()
    return Cursor(epoch, min(position, MAX_POSITION), tag), label


def invalid() -> Refusal:
    return Refusal(
        "This is not a cursor of this feed. Send next_cursor exactly as you received it.",
        code="invalid_cursor",
    )


def _base64(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()
