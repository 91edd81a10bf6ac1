"""No request is answered from a database that has been away until it is checked for a restore."""

import time

from changes.recovery import witness
from changes.utils.turns import Turns

# Upkeep checks twice as often, so requests do it only when it has been held up.
FRESH_SECONDS = 0.5


def _check(requests: list[None]) -> list[None]:
    if not _is_fresh():
        witness.check(remember=False)
    return requests


_turns = Turns[None, None](_check)
_doubted_at = 0.0


def _is_fresh() -> bool:
    return witness.passed_at > max(_doubted_at, time.monotonic() - FRESH_SECONDS)


def doubt() -> None:
    global _doubted_at
    _doubted_at = time.monotonic()


def ensure_checked() -> None:
    if not _is_fresh():
        _turns.run(None)
