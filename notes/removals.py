"""Takes down all that an account has posted, in chunks, so that other writers get their turns."""

import math
import time
from contextlib import suppress
from datetime import timedelta

from django.db import OperationalError, transaction
from django.db.models import Count, Max
from django.utils import timezone

from changes.utils.chunks import fitting
from notes import moderation
from notes.models import Account, Note, Removal, Report

CHUNK = 250
# A writer that waits for SQLite's lock tries again every tenth of a second.
PAUSE_SECONDS = 0.12
# How long the ordering request works on it. Upkeep does the rest, also after a crash.
FIRST_SECONDS = 2


def order(account: Account, operator: str, *, notes: bool, reports: bool) -> Removal:
    last_note, last_report = (
        model.objects.aggregate(last=Max("pk", default=0))["last"] for model in (Note, Report)
    )
    removal = Removal.objects.create(
        account=account,
        operator=operator,
        started_at=timezone.now(),
        last_note=last_note if notes else 0,
        last_report=last_report if reports else 0,
    )
    with suppress(OperationalError):
        _work(removal.pk, FIRST_SECONDS)
    return Removal.objects.get(pk=removal.pk)


def go_on() -> None:
    left_at = timezone.now() - timedelta(seconds=FIRST_SECONDS)
    # Skip only those that their request may still be working on, whatever the clock has done.
    unfinished = Removal.objects.filter(is_done=False)
    for removal in unfinished.exclude(started_at__range=(left_at, timezone.now())):
        _work(removal.pk, math.inf)


def _work(key: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not _take_a_chunk(key) and time.monotonic() < deadline:
        time.sleep(PAUSE_SECONDS)


@transaction.atomic
def _take_a_chunk(key: int) -> bool:
    """Whether it was the last."""
    removal = Removal.objects.select_for_update(no_key=True).get(pk=key)
    if removal.is_done:
        return True
    if notes := _next_notes(removal):
        removal.withdrawn += moderation.withdraw(notes, removal.operator)
    elif reports := _next_reports(removal):
        removal.erased += moderation.erase(reports)
        removal.next_note = max(reports.values())
    removal.is_done = not (_next_notes(removal) or _next_reports(removal))
    removal.save()
    return removal.is_done


def _next_notes(removal: Removal) -> list[int]:
    """Fewer if they have many reports, since those are erased with them."""
    if not removal.last_note:
        return []
    notes = Note.objects.filter(
        account=removal.account_id, is_withdrawn=False, pk__lte=removal.last_note
    )
    keys = list(notes.order_by("created_at", "pk").values_list("pk", flat=True)[:CHUNK])
    reports = Report.objects.filter(note__in=keys).values_list("note").annotate(Count("pk"))
    counts = dict(reports)
    return keys[: fitting((1 + counts.get(key, 0) for key in keys), CHUNK)]


def _next_reports(removal: Removal) -> dict[int, int]:
    """The key of each, with its note's."""
    if not removal.last_report:
        return {}
    reports = Report.objects.filter(account=removal.account_id, note__gte=removal.next_note)
    whole = reports.filter(is_erased=False, pk__lte=removal.last_report)
    return dict(whole.order_by("note").values_list("pk", "note")[:CHUNK])
