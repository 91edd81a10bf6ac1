"""Chooses positions that a restored database will not hand out again.

A position is the database's clock in microseconds. A counter would repeat itself after a
restore, and clients that tell events apart by their sequence would take new ones for old.
"""

import logging
import secrets

from changes.utils.log_throttle import once_a_minute
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# Positions must stay exact in JavaScript, so a clock this near 2^53 is taken to be wrong.
LATEST_CLOCK = 2**53 - 10**15


def is_ahead(position: int, clock: int) -> bool:
    return position > clock + SECOND or clock > LATEST_CLOCK


def allot(count: int, *, above: int, clock: int) -> range:
    if is_ahead(above, clock):
        _warn()
        # Step by a random amount, since a fixed step would repeat a lost history's positions.
        start = max(above, SECOND) + secrets.randbelow(10_000)
    else:
        start = max(above, clock)
    return range(start + 1, start + 1 + count)


def clear_of(position: int, clock: int) -> int:
    """A position past any that a lost history, last seen at `position`, is likely to have used."""
    if is_ahead(position, clock):
        return position + 10 * SECOND + secrets.randbelow(60 * SECOND)
    return position


@once_a_minute
def _warn() -> None:
    logger.warning("A feed's head is ahead of the database's clock. Check that clock.")
