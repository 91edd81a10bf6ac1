"""Where a mirror gets its events: from HTTP, or straight from a feed's log."""

from dataclasses import dataclass
from typing import Protocol

from changes.client.records import Event


@dataclass
class Page:
    events: list[Event]
    next_cursor: str
    has_more: bool


class Expired(Exception):
    """What an HTTP reader gets as a 410."""

    def __init__(self, message: str, next_cursor: str = "", *, replayable: bool = False) -> None:
        super().__init__(message)
        self.next_cursor, self.replayable = next_cursor, replayable


class Pages(Protocol):
    @property
    def source(self) -> str:
        """The name of the feed and its scope. The copy stores it, so it must hold no secret."""

    def read(self, cursor: str) -> Page:
        """The page after a cursor, which may be `snapshot`. Raises Expired."""
