"""`include=record`: what each item's URL gives now."""

from collections.abc import Sequence
from typing import Any

import orjson
from django.db.models import QuerySet
from django.db.models.functions import Length

from changes.utils.among import among
from changes.utils.chunks import fitting
from changes.utils.json import to_json
from notes.models import Note, Report
from notes.presenting import NOTE_COLUMNS, REPORT_COLUMNS, show_note_row, show_report_row

OF_REPORTS = ("report", "erasure")
# Under 2 MB, with room for the rest of the page.
PAGE_BYTES = 1_990_000
# What an item has besides its stored payload: its sequence, the node's URL and, streamed, its id.
ITEM_BYTES = 400

Key = tuple[bool, str]


def records(events: Sequence[tuple[int, str]]) -> dict[int, str]:
    """JSON by position, for as many of the first events as fit in a page."""
    items = [orjson.loads(payload) for _, payload in events]
    keys = [(item["type"] in OF_REPORTS, item["id"]) for item in items]
    # By the lengths of their texts first, so that a page of long notes is not read whole.
    lengths = {
        (is_report, uid): length
        for is_report, text in [
            (False, Length("body") + Length("sources")),
            (True, Length("evidence")),
        ]
        for uid, length in _published(keys, is_report).values_list("uid", text + Length("context"))
    }
    keys = keys[: fitting([lengths.get(key, 0) for key in keys], PAGE_BYTES)]
    found = {
        (is_report, row[0]): to_json(show(row))
        for is_report, columns, show in [
            (False, NOTE_COLUMNS, show_note_row),
            (True, REPORT_COLUMNS, show_report_row),
        ]
        for row in _published(keys, is_report).values_list(*columns)
    }
    texts = [found.get(key, b"null") for key in keys]
    sizes = [ITEM_BYTES + len(e[1].encode()) + len(t) for e, t in zip(events, texts, strict=False)]
    return {
        at: text.decode()
        for (at, _), text in zip(events[: fitting(sizes, PAGE_BYTES)], texts, strict=False)
    }


def _published(keys: list[Key], is_report: bool) -> QuerySet[Any]:
    if not (uids := {uid for kind, uid in keys if kind == is_report}):
        return (Report if is_report else Note).objects.none()
    if not is_report:
        return Note.objects.filter(among("uid", uids), is_withdrawn=False)
    return Report.objects.filter(among("uid", uids), note__is_withdrawn=False)
