"""What changed, when, by whom and why. Callers say who is acting, and actions write the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from django.db.models import QuerySet
from django.utils import timezone

from changes.utils.text import one_line
from feedsite.directory.models import HistoryEntry, Record

By = HistoryEntry.By


class Actor(NamedTuple):
    by: str = By.UNKNOWN
    name: str = ""
    reason: str = ""


_actor = ContextVar("directory_actor", default=Actor())  # noqa: B039
_collected = ContextVar[list[HistoryEntry] | None]("directory_entries", default=None)


@contextmanager
def acting(by: str, name: str = "", reason: str = "") -> Iterator[None]:
    token = _actor.set(Actor(by, name, reason))
    try:
        yield
    finally:
        _actor.reset(token)


@contextmanager
def because(reason: str | None) -> Iterator[None]:
    """The same actor, with this reason if there is one. A cascade gives its cause this way."""
    actor = _actor.get()
    with acting(actor.by, actor.name, one_line(reason, "reason") if reason else actor.reason):
        yield


@contextmanager
def collecting() -> Iterator[list[HistoryEntry]]:
    """What is written meanwhile, cascades included."""
    entries: list[HistoryEntry] = []
    token = _collected.set(entries)
    try:
        yield entries
    finally:
        _collected.reset(token)


def write(record: Record, change: str, detail: str = "") -> None:
    entry = HistoryEntry.objects.create(
        record=record.pk, at=timezone.now(), change=change, detail=detail, **_actor.get()._asdict()
    )
    if (entries := _collected.get()) is not None:
        entries.append(entry)


def of(record: Record) -> QuerySet[HistoryEntry]:
    return HistoryEntry.objects.filter(record=record.pk).order_by("pk")
