"""What operators do to many records at once. Each function says how many it changed."""

from collections.abc import Iterable

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from changes.recovery import takebacks
from notes import actions, erasure
from notes.models import OPEN_FLAG, Note, Report


@transaction.atomic
def withdraw(keys: Iterable[int], operator: str) -> int:
    published = Note.objects.filter(pk__in=list(keys), is_withdrawn=False).only("uid")
    if notes := list(published.order_by("pk").select_for_update(no_key=True)):
        actions.store_withdrawals(notes, operator, timezone.now())
    return len(notes)


@transaction.atomic
def erase(keys: Iterable[int]) -> int:
    whole = Report.objects.filter(pk__in=list(keys), is_erased=False).order_by("pk")
    if uids := list(whole.select_for_update(no_key=True).values_list("uid", flat=True)):
        erasure.blank_reports(Report.objects.filter(uid__in=uids), with_note=False)
        takebacks.note(erasure.ERASURE, uids)
    return len(uids)


def dismiss(reports: QuerySet[Report], operator: str) -> int:
    return reports.filter(OPEN_FLAG).update(dismissed_at=timezone.now(), dismissed_by=operator)
