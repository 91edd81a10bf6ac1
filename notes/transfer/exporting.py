import json
from collections.abc import Generator, Iterator
from typing import Any

import orjson

from changes.backends import backend
from changes.models import TakeBack
from changes.utils.chunks import chunks
from changes.utils.json import to_json
from notes.accounts import LABEL_ERASURE
from notes.models import LINKS, Account, Note, Report
from notes.presenting import (
    NOTE_COLUMNS,
    REPORT_COLUMNS,
    show_note_row,
    show_report_row,
    show_withdrawal,
)
from notes.transfer.lines import LINE_BREAKS
from notes.utils.strict_json import parse_json

# Notes may be 64 KiB each.
CHUNK = 250


def lines() -> Generator[bytes, None, None]:
    """One snapshot. A note is stored after those it is linked to, so its key orders it."""
    with backend.transactions.snapshot():
        yield from _records()


def _records() -> Iterator[bytes]:
    erased = TakeBack.objects.filter(kind=LABEL_ERASURE).values("record")
    unnamed = set(Account.objects.filter(label="", uid__in=erased).values_list("pk", flat=True))

    def marks(account: int | None) -> dict[str, bool]:
        """So that a node that has imported the label erases it too."""
        return {"feed_author_erased": True} if account in unnamed else {}

    notes = Note.objects.order_by("pk").values_list(
        *NOTE_COLUMNS, "pk", "account", "is_withdrawn", "extra"
    )
    for chunk in chunks(notes.iterator(CHUNK), CHUNK):
        withdrawn = _withdrawn([pk for *_, pk, _, is_withdrawn, _ in chunk if is_withdrawn])
        for *row, pk, account, _, extra in chunk:
            if note := withdrawn.get(pk):
                yield _line("withdrawal", _withdrawal(note) | marks(account), note.withdrawal.extra)
            else:
                yield _line("note", show_note_row(row) | marks(account), extra)
    reports = Report.objects.filter(note__is_withdrawn=False).order_by("pk")
    rows = reports.values_list(*REPORT_COLUMNS, "account", "extra")
    for *row, account, extra in rows.iterator(CHUNK):
        fields = show_report_row(row)
        if fields.pop("erased"):
            fields["feed_erased"] = True
        yield _line("report", fields | marks(account), extra)


def _withdrawn(keys: list[int]) -> dict[int, Note]:
    unused = [f"{link}__{field}" for link in LINKS for field in Note.TEXT]
    notes = Note.objects.select_related("account", "withdrawal", *LINKS).defer(*unused)
    return notes.in_bulk(keys) if keys else {}


def _withdrawal(note: Note) -> dict[str, Any]:
    # Without these, a rebuilt node could not tell the note's scoped readers that it is gone.
    parents = {name: getattr(note, name) for name in LINKS}
    scopes = {
        "actor_id": note.account and note.account.uid,
        "topic_key": note.topic_key,
        **{name: p and {"origin": p.origin, "revision": p.revision} for name, p in parents.items()},
    }
    known = {name: value for name, value in scopes.items() if value}
    return show_withdrawal(note.withdrawal) | ({"feed_scopes": known} if known else {})


def _line(type: str, fields: dict[str, Any], extra: str) -> bytes:
    # It belongs to this node's address, not to the record.
    fields.pop("url", None)
    for name, value in parse_json(extra).items() if extra else ():
        fields[name] = orjson.Fragment(json.dumps(value, ensure_ascii=False))
    line = to_json({"type": type, **fields})
    if not line.isascii():
        for character, escape in LINE_BREAKS.items():
            line = line.replace(character.encode(), escape.encode())
    return line + b"\n"
