"""Whether a search finds every note."""

from enum import StrEnum
from typing import NamedTuple

from django.db.models import Sum

from notes.models import Note, SearchBlock, SearchIndex
from notes.search import indexer


class State(StrEnum):
    # Every published note is indexed.
    CURRENT = "current"
    # Notes that were stored lately may be missing.
    BEHIND = "behind"
    # Many notes are missing, as after an upgrade, a restore or an import.
    BUILDING = "building"


class Status(NamedTuple):
    state: State
    # How many notes are known to be missing.
    waiting: int = 0


def read() -> Status:
    """Call it in a transaction that sees one state of the database."""
    if not (page := indexer.unread(SearchIndex.objects.first(), limit=1)):
        return Status(State.BUILDING if Note.objects.exists() else State.CURRENT)
    waiting = SearchBlock.objects.aggregate(total=Sum("waiting", default=0))["total"]
    if waiting > indexer.NOTES:
        return Status(State.BUILDING, waiting)
    is_behind = waiting or page.events or page.has_more or page.backlog
    return Status(State.BEHIND if is_behind else State.CURRENT, waiting)
