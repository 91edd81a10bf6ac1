"""Reads and checks the lines of an export, ours or another node's."""

import io
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from rest_framework import serializers
from rest_framework.serializers import ValidationError

from changes.errors import Refusal
from notes.api.fields import URL, Context, Text, check_json
from notes.api.inputs import (
    MAX_REVISION,
    OPTIONAL,
    LinkInput,
    NoteInput,
    ReportInput,
    explain,
    field_names,
    validate,
)
from notes.content import as_text
from notes.models import ID_PATTERN, LINKS, Note
from notes.utils.strict_json import parse_json

MAX_LINE = 1024 * 1024
# Small enough for a record's exported line to stay under MAX_LINE, however it is escaped.
MAX_TEXT = 128 * 1024
MAX_CONTEXT = 32 * 1024
EXTRA_DEPTH = 16
# JSON allows these in a string, but many line readers split on them.
LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}
SOURCE = re.compile(r"https?://[^\s/?#\x00-\x1f\x7f][^\x00-\x1f\x7f]*", re.IGNORECASE)
ID = re.compile(ID_PATTERN)

Line = dict[str, Any]


class Id(Text):
    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str) or not ID.fullmatch(data):
            raise ValidationError(
                "Expected up to 200 letters, digits or any of _-.~:@ in a string."
            )
        return data


class Time(Text):
    def to_internal_value(self, data: Any) -> str:
        try:
            if (moment := datetime.fromisoformat(data)).tzinfo:
                return moment.astimezone(UTC).isoformat()
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValidationError("Expected a time with its zone, such as 2026-10-05T11:58:12.000Z.")


class Source(Text):
    """Other boards allow spaces, and count characters where the API counts bytes."""

    def to_internal_value(self, data: Any) -> str:
        if not SOURCE.fullmatch(url := super().to_internal_value(data)):
            raise ValidationError("Expected an http(s) URL.")
        return url


class LongContext(Context):
    def check_size(self, text: str) -> None:
        if len(text) > MAX_CONTEXT:
            raise ValidationError(f"It is over {MAX_CONTEXT} characters long.")


class Mark(serializers.BooleanField):
    """Only `true` erases."""

    TRUE_VALUES, FALSE_VALUES = {True}, {False}


class Authored(serializers.Serializer[Any]):
    id = Id()
    origin = URL()
    revision = Text(max_length=MAX_REVISION)
    actor_id = Id()
    author = Text(max_length=80, allow_blank=True, **OPTIONAL)
    feed_author_erased = Mark(required=False)
    created_at = Time()


class NoteLine(NoteInput, Authored):
    body = Text(max_length=MAX_TEXT)
    context = LongContext(**OPTIONAL)  # type: ignore[assignment]
    sources = serializers.ListField(child=Source(max_length=2048), max_length=20, **OPTIONAL)


class ReportLine(ReportInput, Authored):
    context = LongContext(**OPTIONAL)  # type: ignore[assignment]
    feed_erased = Mark(required=False)
    note_id = Id(**OPTIONAL)
    note_origin = URL(**OPTIONAL)

    def validate(self, attrs: Line) -> Line:
        if not (attrs.get("note_id") or attrs.get("note_origin")):
            raise ValidationError("A report needs note_id or note_origin.")
        return attrs


class Scopes(serializers.Serializer[Any]):
    actor_id = Id(**OPTIONAL)
    topic_key = serializers.RegexField(r"\A[0-9a-f]{32}\Z", required=False)
    derived_from = LinkInput(**OPTIONAL)
    request = LinkInput(**OPTIONAL)


class WithdrawalLine(serializers.Serializer[Any]):
    id = Id()
    origin = URL()
    revision = Text(max_length=MAX_REVISION)
    withdrawn_at = Time()
    feed_scopes = Scopes(required=False)
    feed_author_erased = Mark(required=False)


FORMS: dict[str, type[serializers.Serializer[Any]]] = {
    "note": NoteLine,
    "report": ReportLine,
    "withdrawal": WithdrawalLine,
}


def bad_line(number: int, problem: str) -> Refusal:
    return Refusal(f"Line {number}: {problem} Nothing was imported.")


def read(file: io.BufferedReader) -> Iterator[tuple[int, str, Line]]:
    """Each record's line number, type and fields, with the ones we do not use under "extra"."""
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    number = 0
    while True:
        number += 1
        try:
            if not (line := text.readline(2 * MAX_LINE)):
                return
            if len(line) > MAX_LINE and _is_too_long(line):
                raise ValidationError("It is over 1 MiB.")
            # Files joined end to end have a byte-order mark at each join.
            if line := line.strip("\ufeff \t\n"):
                line.encode()
                if line.startswith("["):
                    raise ValidationError("It starts an array. Put one object on each line.")
                yield number, *_check(parse_json(line))
        except UnicodeError:
            raise bad_line(
                number, "It is not valid UTF-8 or UTF-16. Is the file compressed, or a backup?"
            ) from None
        except ValueError as error:
            problem = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
            raise bad_line(number, f"It is not one JSON object: {problem.rstrip('.')}.") from None
        except ValidationError as error:
            raise bad_line(number, explain(error)) from None


def _is_too_long(line: str) -> bool:
    """An escaped line break counts as one character, or an export might not be read back."""
    escapes = sum(line.count(escape) for escape in LINE_BREAKS.values())
    return len(line) == 2 * MAX_LINE or len(line) - 5 * escapes > MAX_LINE


def _check(given: Any) -> tuple[str, Line]:
    if not isinstance(given, dict):
        raise ValidationError("Expected a JSON object.")
    if (type := str(given.pop("type", "")).lower()) not in FORMS:
        raise ValidationError({"type": f"Expected one of: {', '.join(FORMS)}."})
    known = field_names(FORMS[type])
    extra = {name: given.pop(name) for name in given.keys() - known}
    if type == "note":
        extra |= _plain_sources_and_links(given)
    if type == "withdrawal" and extra.keys() & Note.TEXT:
        # It repeats its note, so any of its fields may hold the withdrawn text.
        extra = {}
    kept = _extra_as_text(extra) if extra else ""
    return type, validate(FORMS[type], given) | {"extra": kept}


def _extra_as_text(extra: Line) -> str:
    check_json(extra, EXTRA_DEPTH)
    if len(text := as_text(dict(sorted(extra.items())))) > MAX_TEXT:
        raise ValidationError(
            f"The fields that Feedsite does not use are over {MAX_TEXT} characters."
        )
    return text


def _plain_sources_and_links(note: Line) -> Line:
    """Reduce them to what the API takes. Returns those that said more, for the next export."""
    richer: Line = {}
    sources = note.get("sources")
    if isinstance(sources, list) and any(isinstance(source, dict) for source in sources):
        richer["sources"] = sources
        note["sources"] = [s.get("url") if isinstance(s, dict) else s for s in sources]
    for name in LINKS:
        if isinstance(link := note.get(name), dict):
            link.pop("linked", None)
            note[name] = {
                member: link[member] for member in ("origin", "revision") if member in link
            }
            if note[name] != link:
                richer[name] = link
    return richer
