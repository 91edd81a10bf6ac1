"""Paged lists. A page continues from the last record shown, so new ones cannot shift it."""

from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlencode

from django.db.models import Func, IntegerField, QuerySet
from django.db.models.functions import Length

from changes.backends import backend
from changes.utils.chunks import fitting
from changes.views import parameters
from notes import finding, paging
from notes.models import LINKS, Account, Note, Report
from notes.paths import absolute, note_path
from notes.presenting import NOTE_COLUMNS, REPORT_COLUMNS, show_note_row, show_report_row
from notes.search import queries, terms
from notes.topics import topic_key

NOTE_PARAMS = ("q", "thread", "topic", "actor_id", "kind", "limit", "after")
REPORT_PARAMS = ("limit", "after")
# A primary key that no account has.
NO_ACCOUNT = -1
PAGE_CHARACTERS = 1_000_000
MOST_BYTES_A_CHARACTER = 4
# The long text, all the columns, and the function that shows them.
SHOWN = {
    Note: ("body", NOTE_COLUMNS, show_note_row),
    Report: ("evidence", REPORT_COLUMNS, show_report_row),
}

R = TypeVar("R", Note, Report)


def notes(given: dict[str, str]) -> dict[str, Any]:
    filters, after = _filters(given), _last_shown(Note.objects.all(), given)
    most = parameters.limit(given) + 1
    if "q" in given:
        tokens = terms.of_query(given["q"], **filters)
        with queries.searching() as status:
            found = queries.newest(Note.objects.all(), tokens, most, after)
            return _page(found, given, "/notes") | {"index": status.state}
    root = filters.pop("thread", None)
    thread = [(field, root) for field in ("pk", *LINKS)] if root else []
    found = paging.notes(Note.objects.filter(**filters), most, matching=thread, after=after)
    return _page(found, given, "/notes")


def _filters(given: dict[str, str]) -> dict[str, Any]:
    filters: dict[str, Any] = {}
    if "topic" in given:
        filters["topic_key"] = topic_key(given["topic"])
    if "actor_id" in given:
        author = Account.objects.filter(uid=given["actor_id"]).values_list("pk", flat=True)
        filters["account"] = author.first() or NO_ACCOUNT
    if "kind" in given:
        if given["kind"] not in Note.Kind.values:
            raise parameters.invalid(f"The parameter kind must be {' or '.join(Note.Kind.values)}.")
        filters["kind"] = given["kind"]
    if "thread" in given:
        filters["thread"] = finding.find_note(given["thread"], Note.objects.only("pk")).pk
    return filters


def reports(note_id: str, given: dict[str, str]) -> dict[str, Any]:
    note = finding.find_note(note_id, Note.objects.only("uid", "is_withdrawn"))
    finding.check_reportable(note)
    found = Report.objects.filter(note=note).order_by("pk")
    if last := _last_shown(found, given):
        found = found.filter(pk__gt=last.pk)
    return _page(found, given, f"{note_path(note.uid)}/reports")


def _last_shown(records: QuerySet[R], given: dict[str, str]) -> R | None:
    if "after" not in given:
        return None
    if (last := records.filter(uid=given["after"]).only("created_at").first()) is None:
        raise parameters.invalid(
            "The parameter after names no record of this list. Follow next_url."
        )
    return last


def _page(found: QuerySet[R], given: dict[str, str], path: str) -> dict[str, Any]:
    text, columns, show = SHOWN[found.model]
    limit = _fitting(found, text, parameters.limit(given))
    rows = list(found.values_list(*columns)[: limit + 1])
    items, next_url = [show(row) for row in rows[:limit]], None
    if len(rows) > limit:
        next_url = absolute(f"{path}?{urlencode({**given, 'after': items[-1]['id']})}")
    return {"items": items, "next_url": next_url}


def _fitting(found: QuerySet[R], text: str, limit: int) -> int:
    """A page ends early rather than grow to hundreds of megabytes.

    PostgreSQL must read a text to count its characters, but not its bytes, so those come first.
    """
    template = backend.dialect.BYTES_OF.format("%(expressions)s")
    length = partial(Func, template=template, output_field=IntegerField())
    sizes = list(found.values_list(length(text) + length("context"), flat=True)[:limit])
    if sum(sizes) > PAGE_CHARACTERS:
        most = fitting(sizes, PAGE_CHARACTERS * MOST_BYTES_A_CHARACTER)
        sizes = list(found.values_list(Length(text) + Length("context"), flat=True)[:most])
    return fitting(sizes, PAGE_CHARACTERS)
