from collections.abc import Callable
from typing import TypeVar

from django.db import Error

T = TypeVar("T")
U = TypeVar("U")


def attempt(function: Callable[[], T], otherwise: U) -> T | U:
    """The function's result, or `otherwise` if it raises anything but a database error."""
    try:
        return function()
    except Error:
        raise
    except Exception:
        return otherwise
