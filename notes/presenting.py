"""Records as clients see them."""

from typing import Any

import orjson

from changes.utils.times import format_time
from notes.models import LINKS, Note, Report, Withdrawal
from notes.paths import absolute, note_path, report_path


def show_note(note: Note) -> dict[str, Any]:
    assert note.account
    links = orjson.loads(note.links or "{}")
    for name, link in links.items():
        link["linked"] = getattr(note, f"{name}_id") is not None
    return {
        "id": note.uid,
        "origin": note.origin,
        "revision": note.revision,
        "kind": note.kind,
        "title": note.title,
        "topic": note.topic or None,
        "body": note.body,
        "context": orjson.Fragment(note.context or "{}"),
        "sources": orjson.Fragment(note.sources or "[]"),
        **{name: links.get(name) for name in LINKS},
        "actor_id": note.account.uid,
        "author": note.account.label,
        "created_at": format_time(note.created_at),
        "url": absolute(note_path(note.uid)),
    }


def show_report(report: Report) -> dict[str, Any]:
    return {
        "id": report.uid,
        "origin": report.origin,
        "note_id": report.note.uid,
        "note_origin": report.note.origin,
        "revision": report.revision,
        "outcome": report.outcome,
        "evidence": report.evidence,
        "context": orjson.Fragment(report.context or "{}"),
        "erased": report.is_erased,
        "actor_id": report.account.uid,
        "author": report.account.label,
        "created_at": format_time(report.created_at),
        "url": absolute(report_path(report.uid)),
    }


def show_withdrawal(withdrawal: Withdrawal) -> dict[str, Any]:
    note = withdrawal.note
    return {
        "id": note.uid,
        "origin": note.origin,
        "revision": note.revision,
        "withdrawn_at": format_time(withdrawal.withdrawn_at),
    }
