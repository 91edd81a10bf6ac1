"""Serializer fields that take exactly what was sent, and nothing that cannot be stored."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rest_framework import serializers
from rest_framework.fields import SkipField, empty
from rest_framework.serializers import ValidationError

from notes.content import as_text

CONTEXT_BYTES = 8 * 1024
CONTEXT_DEPTH = 16
URL_BYTES = 2048
UNSTORABLE = re.compile("[\0\ud800-\udfff]")
HTTP_URL = re.compile(r"https?://[^\s/?#\x00-\x1f\x7f][^\s\x00-\x1f\x7f]*", re.IGNORECASE)


def check_text(text: str) -> None:
    if text.isascii() and "\0" not in text:
        return
    if found := UNSTORABLE.search(text):
        what = "a NUL character" if found[0] == "\0" else "a lone surrogate"
        raise ValidationError(f"It contains {what}.")


def check_json(value: Any, depth: int) -> None:
    if isinstance(value, str):
        check_text(value)
    elif isinstance(value, dict | list):
        if depth == 0:
            raise ValidationError(f"It is nested more than {CONTEXT_DEPTH} deep.")
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            check_json(inner, depth - 1)


class Strict(serializers.Serializer[Any]):
    """Refuses unknown fields."""

    def to_internal_value(self, data: Any) -> Any:
        if not isinstance(data, Mapping):
            raise ValidationError({"non_field_errors": ["Expected a JSON object."]})
        if unknown := sorted(data.keys() - self.fields.fields.keys()):
            problem = f"Unknown field {unknown[0][:80]!r}. Use: {', '.join(self.fields)}."
            raise ValidationError({"non_field_errors": [problem]})
        # DRF's own loop takes longer than the fields do, but it gathers their errors.
        if self.is_plain:
            with suppress(ValidationError, SkipField):
                fields = self.fields.fields.items()
                return {name: it.run_validation(data.get(name, empty)) for name, it in fields}
        return super().to_internal_value(data)

    @cached_property
    def is_plain(self) -> bool:
        """Whether each field's value goes straight to the result, under its own name."""
        return not any(
            field.read_only or field.source != name or hasattr(self, f"validate_{name}")
            for name, field in self.fields.items()
        )

    def run_validators(self, value: Any) -> None:
        # DRF would first go through every field for their defaults.
        if self.validators:
            super().run_validators(value)


class Text(serializers.CharField):
    """DRF's own trims, and turns numbers into strings."""

    def __init__(self, *, validators: Sequence[Any] = (), **kwargs: Any) -> None:
        super().__init__(trim_whitespace=False, **kwargs)
        # Not CharField's own: to_internal_value makes those checks without a loop in Python.
        self.validators = list(validators)
        self.is_plain = not validators

    def run_validation(self, data: Any = empty) -> Any:
        # The rest of DRF's steps are for missing, null and empty values.
        if self.is_plain and data and isinstance(data, str):
            return self.to_internal_value(data)
        return super().run_validation(data)

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            raise ValidationError("Expected a string.")
        if self.max_length and len(data) > self.max_length:
            raise ValidationError(f"It is over {self.max_length} characters long.")
        if not self.allow_blank and data.isspace():
            self.fail("blank")
        check_text(data)
        return data


class URL(Text):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=URL_BYTES, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        url = super().to_internal_value(data)
        if not HTTP_URL.fullmatch(url) or len(url.encode()) > URL_BYTES:
            raise ValidationError(f"Expected an http(s) URL of at most {URL_BYTES} bytes.")
        return url


class Choice(serializers.ChoiceField):
    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str) or data not in self.choices:
            raise ValidationError(f"Expected one of: {', '.join(self.choices)}.")
        return data


class Context(serializers.DictField):
    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise ValidationError("Expected a JSON object.")
        check_json(data, CONTEXT_DEPTH)
        self.check_size(as_text(data))
        return data

    def check_size(self, text: str) -> None:
        if len(text.encode()) > CONTEXT_BYTES:
            raise ValidationError(f"It is over {CONTEXT_BYTES // 1024} KiB.")
