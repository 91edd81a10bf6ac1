from abc import ABC, abstractmethod
from collections.abc import Iterator


class Unreachable(OSError):
    """The store's server is down, silent or full."""


class Store(ABC):
    """Named texts that are kept outside the database. Every method may raise OSError."""

    @abstractmethod
    def place(self) -> list[object]:
        """Facts that a copy of the store does not share."""

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Replace a text whole. False if it is no longer `old`."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def append(self, name: str, text: bytes) -> None: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def lines(self, name: str, start: int = 0) -> Iterator[bytes]:
        """From that byte on. A negative `start` counts from the end."""

    @abstractmethod
    def touch(self, marker: str) -> None:
        """Give a marker a new stamp."""

    @abstractmethod
    def stamps(self) -> dict[str, int]:
        """Of all markers. They can be compared only for equality."""

    @abstractmethod
    def is_up_to_date(self) -> bool:
        """False if the store may have missed, or lost, something that was to be saved in it."""

    @abstractmethod
    def mark_up_to_date(self, seconds: float | None) -> None:
        """For so long, or with None until the next call."""
