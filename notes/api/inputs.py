"""What clients may send."""

from collections.abc import Iterator, KeysView
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from rest_framework import serializers
from rest_framework.fields import empty

from notes.api.fields import URL, Choice, Context, Strict, Text
from notes.content import TITLE_LENGTH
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
    # With an unknown field, the error must list all that are known.
    is_known = isinstance(data, dict) and data.keys() <= field_names(form)
    return dict(_instance(form, frozenset(data) if is_known else None).run_validation(data))


@cache
def field_names(form: type[serializers.Serializer[Any]]) -> KeysView[str]:
    return dict(form().fields).keys()


@lru_cache(maxsize=256)
def _instance(
    form: type[serializers.Serializer[Any]], given: frozenset[str] | None
) -> serializers.Serializer[Any]:
    """Without the optional fields that are not given, which DRF is slow to skip.

    Validation keeps no state, and copying the fields costs more than checking them.
    """
    instance = form()
    for name, field in list(instance.fields.items()):
        is_absent = given is not None and name not in given
        if is_absent and not field.required and field.default is empty:
            del instance.fields[name]
    return instance


def explain(error: serializers.ValidationError) -> str:
    """One line that names the fields at fault."""
    return " ".join(islice(_problems(error.detail, ()), 5))


def _problems(detail: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(detail, dict):
        for name, inner in detail.items():
            yield from _problems(inner, path if name == "non_field_errors" else (*path, str(name)))
    elif isinstance(detail, list):
        for inner in detail:
            yield from _problems(inner, path)
    else:
        yield f"{'.'.join(path)}: {detail}" if path else str(detail)
