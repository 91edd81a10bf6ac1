"""The triggers that copy each write to the outbox."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from changes.backends import backend
from changes.capture import noticed
from changes.capture.tables import Capture, captures
from changes.feeds import registry
from changes.models import Fingerprint, Head
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)


def declared() -> list[Capture]:
    """With those for noticed reads, as of the last `noticed.load`."""
    sources = (source for feed in registry.values() for source in feed.sources)
    return [capture for source in sources for capture in captures(source).values()]


def load_noticed() -> None:
    """`noticed.load`, for a database that may not have been migrated."""
    if "reads" in backend.triggers.columns(Head._meta.db_table):
        noticed.load()


def has_table(capture: Capture) -> bool:
    return bool(backend.triggers.columns(capture.table))


def is_current(capture: Capture) -> bool:
    return has_table(capture) and backend.triggers.is_current(capture, capture.schema_hash)


def must_wait(capture: Capture) -> bool:
    """For background work: whether to leave the installation until the table is free."""
    if is_busy := backend.triggers.would_stall(capture):
        _warn(capture.table)
    return is_busy


@once_a_minute
def _warn(table: str) -> None:
    logger.warning("The triggers on %s will be installed once a long transaction has ended.", table)


def faults() -> Iterator[str]:
    yield from backend.triggers.faults()
    load_noticed()
    for capture in filter(has_table, declared()):
        if not backend.triggers.is_current(capture, capture.schema_hash):
            yield (
                f"{capture.source.feed.name}: the triggers on {capture.table} are missing, disabled"
                " or out of date, so writes may pass unseen."
            )


@contextmanager
def lifted() -> Iterator[None]:
    """Drop the triggers in a transaction that replaces both the tables and the feeds' history."""
    load_noticed()
    current = list(filter(is_current, declared()))
    for capture in current:
        backend.triggers.drop(capture.name)
    yield
    for capture in current:
        backend.triggers.install(capture, capture.schema_hash)
    # Forget the fingerprints, so that the new files and triggers do not count as drift.
    Fingerprint.objects.all().delete()
