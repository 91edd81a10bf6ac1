import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

P = ParamSpec("P")


def once_a_minute(warn: Callable[P, None]) -> Callable[P, None]:
    """Pass on at most one call a minute, so that a lasting fault does not flood the log."""
    quiet_until = 0.0

    @wraps(warn)
    def limited(*args: P.args, **kwargs: P.kwargs) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + 60
            warn(*args, **kwargs)

    return limited
