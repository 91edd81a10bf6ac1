"""Turns valid input into the columns that hold it."""

import json
import re
from typing import Any

from notes.topics import topic_key

TITLE_LENGTH = 180
FIRST_LINE = re.compile(r"[^\s\ufeff][^\r\n]*")

Link = dict[str, str]

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def as_text(value: Any) -> str:
    return _encode(value) if value else ""


def note_columns(
    *,
    body: str,
    title: str | None = None,
    topic: str | None = None,
    kind: str | None = None,
    context: dict[str, Any] | None = None,
    sources: list[str] | None = None,
    derived_from: Link | None = None,
    request: Link | None = None,
) -> dict[str, str]:
    if not title and (line := FIRST_LINE.search(body)):
        title = line[0][:TITLE_LENGTH].rstrip()
    links = {"derived_from": derived_from, "request": request}
    return {
        "body": body,
        "title": title or "",
        "topic": topic or "",
        "topic_key": topic_key(topic or ""),
        "kind": kind or "note",
        "context": as_text(context),
        "sources": as_text(sources),
        "links": as_text({name: link for name, link in links.items() if link}),
    }


def report_columns(
    *,
    revision: str,
    outcome: str,
    evidence: str | None = None,
    context: dict[str, Any] | None = None,
) -> dict[str, str]:
    return {
        "revision": revision,
        "outcome": outcome,
        "evidence": evidence or "",
        "context": as_text(context),
    }
