"""Idempotency keys: a retry gets the first record back."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from django.db import IntegrityError

from changes.errors import Refusal
from notes import finding
from notes.models import Account, Note, Report
from notes.utils.keys import digest

R = TypeVar("R", Note, Report)


def once(
    model: type[R], account: Account, key: str, sent: Mapping[str, Any], store: Callable[[str], R]
) -> R:
    """Call `store`, one transaction, with the key's column, unless this account has done so."""
    column = digest(key) if key else ""

    def earlier() -> R | None:
        retryable = model.objects.exclude(idempotency_key="")
        return retryable.filter(account=account, idempotency_key=column).first()

    if not key or (first := earlier()) is None:
        try:
            return store(column)
        except (IntegrityError, Refusal):
            # A racing twin may have committed while this one waited.
            if not key or (first := earlier()) is None:
                raise
    _check_same(first, sent)
    return first


def _check_same(first: Note | Report, sent: Mapping[str, Any]) -> None:
    # Compared with the record itself: a stored hash of the text would outlive its erasure.
    note = first if isinstance(first, Note) else first.note
    if note.is_withdrawn:
        raise finding.withdrawn(note)
    if isinstance(first, Report) and first.is_erased:
        raise Refusal("An operator erased this report.", code="withdrawn", status=410)
    for name, value in sent.items():
        stored = getattr(first, name)
        if stored != value and not (name == "context" and _sorted(stored) == _sorted(value)):
            message = "This Idempotency-Key was already used for a different request."
            raise Refusal(message, code="idempotency_conflict", status=409)


def _sorted(text: str) -> str:
    return json.dumps(json.loads(text or "{}"), sort_keys=True)
