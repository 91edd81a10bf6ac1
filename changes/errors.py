from collections.abc import Iterator
from itertools import islice
from typing import Any

from rest_framework.exceptions import APIException, ValidationError


class Refusal(APIException):
    """A request that cannot be met, with a message fit for a client, an operator or a terminal."""

    def __init__(self, message: str, *, code: str = "refused", status: int = 400, **extra: Any):
        self.message = message
        self.code = code
        self.status_code = status
        self.extra = extra
        # What DRF's own exception handler answers with.
        self.detail = dict[str, Any](code=code, message=message, **extra)

    def __str__(self) -> str:
        return self.message


class UntrackedWrite(RuntimeError):
    """A write that would change a tracked model without telling its feed."""


def explain(error: ValidationError) -> str:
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
