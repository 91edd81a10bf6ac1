from collections.abc import Iterable
from typing import Any

from rest_framework.exceptions import APIException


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


class RetryLater(Refusal):
    def __init__(self, message: str, *, code: str = "unavailable", status: int = 503, seconds: int):
        super().__init__(message, code=code, status=status)
        # DRF's exception handler sends this as Retry-After.
        self.wait = seconds


def choose_from(names: Iterable[str]) -> str:
    return f"Choose from: {listed}." if (listed := ", ".join(names)) else "There are none."


def no_such_feed(name: str, choices: Iterable[str]) -> Refusal:
    return Refusal(f"There is no feed {name[:80]!r}. {choose_from(choices)}")


def being_restored() -> RetryLater:
    return RetryLater("The database is being restored. Try again shortly.", seconds=5)


class UntrackedWrite(RuntimeError):
    """A write was refused because a feed could not tell its readers about it."""
