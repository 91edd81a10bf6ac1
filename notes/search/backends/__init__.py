"""Stores tokens in the database's own full-text index. Each database has a module here."""

from collections.abc import Sequence
from typing import Protocol

from django.db import connection

from notes.models import SearchBlock
from notes.search.backends import postgresql, sqlite


class Store(Protocol):
    def add(self, block: SearchBlock, notes: dict[int, list[str]]) -> None:
        """Index tokens by their notes' keys. Adding a note again changes nothing."""

    def matches(self, block: SearchBlock, tokens: Sequence[str]) -> list[int]:
        """The keys of the block's notes that have every token. Some may be withdrawn."""

    def purge(self, block: SearchBlock) -> bool:
        """Remove the block's withdrawn notes. False if that takes a rebuild."""

    def drop_generation(self, block: SearchBlock) -> None:
        """Delete the generation that a rebuild replaces."""

    def clear_some(self) -> bool:
        """Delete a part of the whole index, in a short time. False once it is empty."""


store: Store = sqlite if connection.vendor == "sqlite" else postgresql
