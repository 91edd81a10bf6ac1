"""Records as clients see them.

Lists read rows and not model instances, which take longer to make than to show.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import orjson

from changes.utils.times import format_time
from notes.models import LINKS, Note, Report, Withdrawal
from notes.paths import absolute, note_path, report_path

# For `values_list`.
COMMON_COLUMNS = ("uid", "origin", "revision", "account__uid", "account__label", "created_at")
NOTE_COLUMNS = (
    *COMMON_COLUMNS,
    *("kind", "title", "topic", "body", "context", "sources", "links"),
    *(f"{name}_id" for name in LINKS),
)
REPORT_COLUMNS = (
    *COMMON_COLUMNS,
    *("note__uid", "note__origin", "outcome", "evidence", "context", "is_erased"),
)

_note_row = attrgetter(*(name.replace("__", ".") for name in NOTE_COLUMNS))
_report_row = attrgetter(*(name.replace("__", ".") for name in REPORT_COLUMNS))


def show_note(note: Note) -> dict[str, Any]:
    return show_note_row(_note_row(note))


def show_report(report: Report) -> dict[str, Any]:
    return show_report_row(_report_row(report))


def show_note_row(row: Sequence[Any]) -> dict[str, Any]:
    uid, origin, revision, actor_id, author, created_at, *own = row
    kind, title, topic, body, context, sources, given_links, *parents = own
    links = dict.fromkeys(LINKS)
    if given_links:
        for name, link in orjson.loads(given_links).items():
            links[name] = link | {"linked": parents[LINKS.index(name)] is not None}
    return {
        "id": uid,
        "origin": origin,
        "revision": revision,
        "kind": kind,
        "title": title,
        "topic": topic or None,
        "body": body,
        "context": orjson.Fragment(context or "{}"),
        "sources": orjson.Fragment(sources or "[]"),
        **links,
        "actor_id": actor_id,
        "author": author,
        "created_at": format_time(created_at),
        "url": absolute(note_path(uid)),
    }


def show_report_row(row: Sequence[Any]) -> dict[str, Any]:
    uid, origin, revision, actor_id, author, created_at, *own = row
    note_id, note_origin, outcome, evidence, context, is_erased = own
    return {
        "id": uid,
        "origin": origin,
        "note_id": note_id,
        "note_origin": note_origin,
        "revision": revision,
        "outcome": outcome,
        "evidence": evidence,
        "context": orjson.Fragment(context or "{}"),
        "erased": is_erased,
        "actor_id": actor_id,
        "author": author,
        "created_at": format_time(created_at),
        "url": absolute(report_path(uid)),
    }


def show_withdrawal(withdrawal: Withdrawal) -> dict[str, Any]:
    note = withdrawal.note
    return {
        "id": note.uid,
        "origin": note.origin,
        "revision": note.revision,
        "withdrawn_at": format_time(withdrawal.withdrawn_at),
    }
