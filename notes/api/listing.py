"""Paged lists. A page continues from the last record shown, so new ones cannot shift it."""

from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlencode

from django.db.models import QuerySet, Subquery
from django.db.models.functions import Length

from changes.utils.chunks import fitting
from changes.views import parameters
from notes import finding, paging
from notes.models import LINKS, Account, Note, Report
from notes.paths import absolute, note_path
from notes.presenting import show_note, show_report
from notes.topics import topic_key

NOTE_PARAMS = ("thread", "topic", "actor_id", "kind", "limit", "after")
REPORT_PARAMS = ("limit", "after")
PAGE_CHARACTERS = 1_000_000

R = TypeVar("R", Note, Report)


def notes(given: dict[str, str]) -> dict[str, Any]:
    found = Note.objects.select_related("account")
    if "topic" in given:
        found = found.filter(topic_key=topic_key(given["topic"]))
    if "actor_id" in given:
        author = Account.objects.filter(uid=given["actor_id"])
        found = found.filter(account=Subquery(author.values("pk")[:1]))
    if "kind" in given:
        if given["kind"] not in Note.Kind.values:
            raise parameters.invalid(f"The parameter kind must be {' or '.join(Note.Kind.values)}.")
        found = found.filter(kind=given["kind"])
    after = _last_shown(Note.objects.all(), given)
    thread = []
    if "thread" in given:
        root = finding.find_note(given["thread"], Note.objects.only("pk"))
        thread = [(field, root.pk) for field in ("pk", *LINKS)]
    found = paging.notes(found, parameters.limit(given) + 1, matching=thread, after=after)
    return _page(found, given, "/notes", show_note)


def reports(note_id: str, given: dict[str, str]) -> dict[str, Any]:
    note = finding.find_note(note_id)
    finding.check_reportable(note)
    found = note.reports.select_related("account").order_by("pk")
    if last := _last_shown(found, given):
        found = found.filter(pk__gt=last.pk)
    return _page(found, given, f"{note_path(note.uid)}/reports", show_report)


def _last_shown(records: QuerySet[R], given: dict[str, str]) -> R | None:
    if "after" not in given:
        return None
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
