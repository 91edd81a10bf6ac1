"""The triggers that copy each write to the outbox. Both databases' modules have one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from django.db import connection

from changes.capture import tickets
from changes.capture.tables import Capture, captures
from changes.capture.triggers import postgresql, sqlite
from changes.feeds import registry
from changes.models import Fingerprint


class Backend(Protocol):
    def installed(self) -> set[str]:
        """The names of the captures that have triggers, declared or not."""

    def columns(self, table: str) -> dict[str, Any]: ...

    def storage(self, table: str) -> object:
        """Changes when ALTER TABLE may have rewritten values and left their types as they were."""

    def is_firing(self, capture: Capture) -> bool:
        """Whether its triggers see every write, whatever they copy of it."""

    def can_install(self) -> bool:
        """Whether all that the triggers write to is there. During a migration it may not be."""

    def is_current(self, capture: Capture, schema_hash: str) -> bool: ...

    def install(self, capture: Capture, schema_hash: str) -> None: ...

    def drop(self, name: str) -> None: ...


def backend() -> Backend:
    return sqlite if connection.vendor == "sqlite" else postgresql


def declared() -> list[Capture]:
    sources = (source for feed in registry.values() for source in feed.sources)
    return [capture for source in sources for capture in captures(source).values()]


def has_table(capture: Capture) -> bool:
    return bool(backend().columns(capture.table))


def is_current(capture: Capture) -> bool:
    return has_table(capture) and backend().is_current(capture, capture.schema_hash)


def faults() -> Iterator[str]:
    if backend().columns("changes_ticket") and not tickets.is_installed():
        yield "The trigger on changes_ticket is missing or disabled, so events may be out of order."
    for capture in filter(has_table, declared()):
        if not backend().is_current(capture, capture.schema_hash):
            yield (
                f"{capture.source.feed.name}: the triggers on {capture.table} are missing, disabled"
                " or out of date, so writes may pass unseen."
            )


@contextmanager
def lifted() -> Iterator[None]:
    """For a transaction that replaces the tables and the feeds' history together."""
    current = list(filter(is_current, declared()))
    for capture in current:
        backend().drop(capture.name)
    yield
    for capture in current:
        backend().install(capture, capture.schema_hash)
    # The new files and triggers are no sign of drift.
    Fingerprint.objects.all().delete()
