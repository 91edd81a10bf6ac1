import json
from collections.abc import Generator, Iterator
from typing import Any

import orjson

from changes.models import TakeBack
from changes.utils import sql
from changes.utils.json import to_json
from notes.accounts import LABEL_ERASURE
from notes.models import LINKS, Account, Note, Report
from notes.presenting import show_note, show_report, show_withdrawal
from notes.transfer.lines import LINE_BREAKS
from notes.utils.strict_json import parse_json

# Notes may be 64 KiB each.
CHUNK = 250


def lines() -> Generator[bytes, None, None]:
    """One snapshot. A note is stored after those it is linked to, so its key orders it."""
    with sql.snapshot():
        yield from _records()


def _records() -> Iterator[bytes]:
    erased = TakeBack.objects.filter(kind=LABEL_ERASURE).values("record")
    unnamed = set(Account.objects.filter(label="", uid__in=erased).values_list("pk", flat=True))

    def marks(record: Note | Report) -> dict[str, bool]:
        """So that a node that has imported the text erases it too."""
        is_erased = isinstance(record, Report) and record.is_erased
        found = {"feed_erased": is_erased, "feed_author_erased": record.account_id in unnamed}
        return {name: True for name, is_so in found.items() if is_so}

    notes = Note.objects.select_related("account", "withdrawal").order_by("pk")
    for note in notes.iterator(CHUNK):
        if note.is_withdrawn:
            yield _line("withdrawal", _withdrawal(note) | marks(note), note.withdrawal.extra)
        else:
            yield _line("note", show_note(note) | marks(note), note.extra)
    reports = Report.objects.filter(note__is_withdrawn=False).select_related("account", "note")
    deferred = [f"note__{name}" for name in Note.TEXT]
    for report in reports.defer(*deferred).order_by("pk").iterator(CHUNK):
        fields = show_report(report) | marks(report)
        del fields["erased"]
        yield _line("report", fields, report.extra)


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
    kept = parse_json(extra) if extra else {}
    fields |= {
        name: orjson.Fragment(json.dumps(value, ensure_ascii=False)) for name, value in kept.items()
    }
    line = to_json({"type": type, **fields})
    for character, escape in LINE_BREAKS.items():
        line = line.replace(character.encode(), escape.encode())
    return line + b"\n"
