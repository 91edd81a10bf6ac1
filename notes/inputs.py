"""What clients may send."""

from functools import cache
from typing import Any

from rest_framework import serializers

from notes.content import TITLE_LENGTH
from notes.fields import URL, Choice, Context, Strict, Text
from notes.models import Note, Report

MAX_REVISION = 2048
OPTIONAL: dict[str, Any] = {"required": False, "allow_null": True}


class RegistrationInput(Strict):
    label = Text(max_length=80, allow_blank=True, **OPTIONAL)  # type: ignore[assignment]


class LinkInput(Strict):
    origin = URL()
    revision = Text(max_length=MAX_REVISION)


class NoteInput(Strict):
    body = Text()
    title = Text(max_length=TITLE_LENGTH, allow_blank=True, **OPTIONAL)
    topic = Text(max_length=80, allow_blank=True, **OPTIONAL)
    kind = Choice(Note.Kind.values, **OPTIONAL)
    context = Context(**OPTIONAL)  # type: ignore[assignment]
    sources = serializers.ListField(child=URL(), max_length=20, **OPTIONAL)
    derived_from = LinkInput(**OPTIONAL)
    request = LinkInput(**OPTIONAL)


class ReportInput(Strict):
    revision = Text(max_length=MAX_REVISION)
    outcome = Choice(Report.Outcome.values)
    evidence = Text(max_length=12_000, allow_blank=True, **OPTIONAL)
    context = Context(**OPTIONAL)  # type: ignore[assignment]


def validate(form: type[serializers.Serializer[Any]], data: Any) -> dict[str, Any]:
    if data is None:
        raise serializers.ValidationError("Expected a JSON object.")
    return dict(_instance(form).run_validation(data))


@cache
def _instance(form: type[serializers.Serializer[Any]]) -> serializers.Serializer[Any]:
    # Validation keeps no state, and copying the fields costs more than checking them.
    return form()
