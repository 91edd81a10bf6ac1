"""Chooses positions that a restored database will not hand out again.

A position is the database's clock in microseconds. A counter would repeat itself after a
restore, and a reader whose cursor it had passed would miss events without being told.
"""

import logging
import secrets
import time

logger = logging.getLogger(__name__)

SECOND = 1_000_000
# Changing one digit of a multiple of 11 never gives another, so a damaged cursor names no event.
STRIDE = 11
# Positions must stay exact in JavaScript, so a clock this near 2^53 is taken to be wrong.
LATEST_CLOCK = 2**53 - 10**15

_warn_after = 0.0


def is_ahead(position: int, clock: int) -> bool:
    return position > clock + SECOND or clock > LATEST_CLOCK


def allot(count: int, *, above: int, clock: int) -> range:
    if is_ahead(above, clock):
        _warn()
        # A fixed step would retrace a lost history exactly.
        start = above + STRIDE * secrets.randbelow(1000)
    else:
        start = max(above, clock)
    first = start - start % STRIDE + STRIDE
    return range(first, first + count * STRIDE, STRIDE)


def clear_of(position: int, clock: int) -> int:
    """A position past any that a lost history, last seen at `position`, is likely to have used."""
    if is_ahead(position, clock):
        return position + 10 * SECOND + secrets.randbelow(60 * SECOND)
    return position


def _warn() -> None:
    global _warn_after
    if time.monotonic() >= _warn_after:
        _warn_after = time.monotonic() + 60
        logger.warning("A feed's head is ahead of the database's clock. Check that clock.")
