"""Paged lists. A page continues from the last record shown, so new ones cannot shift it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

from django.db.models import QuerySet, Subquery
from django.db.models.functions import Length

from changes.utils.chunks import fitting
from changes.views import parameters
from notes import finding
from notes.models import LINKS, Account, Note, Report
from notes.paths import absolute, note_path
from notes.presenting import show_note, show_report
from notes.topics import topic_key

NOTE_PARAMS = ("thread", "topic", "actor_id", "kind", "limit", "after")
REPORT_PARAMS = ("limit", "after")
PAGE_CHARACTERS = 1_000_000

R = TypeVar("R", Note, Report)


def notes(given: dict[str, str]) -> dict[str, Any]:
    found = Note.objects.filter(is_withdrawn=False).select_related("account")
    if "topic" in given:
        found = found.filter(topic_key=topic_key(given["topic"]))
    if "actor_id" in given:
        author = Account.objects.filter(uid=given["actor_id"])
        found = found.filter(account=Subquery(author.values("pk")))
    if "kind" in given:
        if given["kind"] not in Note.Kind.values:
            raise parameters.invalid(f"The parameter kind must be {' or '.join(Note.Kind.values)}.")
        found = found.filter(kind=given["kind"])
    if "after" in given:
        last = _last_shown(Note.objects.all(), given)
        found = found.filter(created_at__lte=last.created_at)
        found = found.exclude(created_at=last.created_at, pk__gte=last.pk)
    found = found.order_by("-created_at", "-pk")
    if "thread" in given:
        root = finding.find_note(given["thread"], Note.objects.only("pk"))
        found = linked_by(("pk", *LINKS), root, found, parameters.limit(given) + 1)
    return _page(found, given, "/notes", show_note)


def linked_by(
    fields: Sequence[str], root: Note, ordered: QuerySet[Note], most: int
) -> QuerySet[Note]:
    """Good for its first `most` notes. Each field has an index, so no thread is sorted whole."""
    parts = [ordered.filter(**{field: root.pk}).values_list("pk", flat=True) for field in fields]
    return ordered.filter(pk__in=[pk for part in parts for pk in part[:most]])


def reports(note_id: str, given: dict[str, str]) -> dict[str, Any]:
    note = finding.find_note(note_id)
    finding.check_reportable(note)
    found = note.reports.select_related("account").order_by("pk")
    if "after" in given:
        found = found.filter(pk__gt=_last_shown(found, given).pk)
    return _page(found, given, f"{note_path(note.uid)}/reports", show_report)


def _last_shown(records: QuerySet[R], given: dict[str, str]) -> R:
    if (last := records.filter(uid=given["after"]).first()) is None:
        raise parameters.invalid(
            "The parameter after names no record of this list. Follow next_url."
        )
    return last


def _page(
    found: QuerySet[R], given: dict[str, str], path: str, show: Callable[[R], dict[str, Any]]
) -> dict[str, Any]:
    # A page ends early rather than grow to hundreds of megabytes.
    text = "body" if found.model is Note else "evidence"
    sizes = found.values_list(Length(text) + Length("context"), flat=True)[
        : parameters.limit(given)
    ]
    limit = fitting(sizes, PAGE_CHARACTERS)
    records = list(found[: limit + 1])
    next_url = None
    if len(records) > limit:
        next_url = absolute(f"{path}?{urlencode({**given, 'after': records[limit - 1].uid})}")
    return {"items": [show(record) for record in records[:limit]], "next_url": next_url}
