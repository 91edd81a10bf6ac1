"""`upkeep` records that it is alive."""

from changes import claims
from changes.models import Claim
from changes.utils import sql
from changes.utils.times import SECOND

NAME = "upkeep"
SECONDS = 10


def record() -> None:
    with claims.claimed(NAME, 0, claims.PATIENCE_SECONDS):
        pass


def last_seen() -> int:
    """By the database's clock. Zero if none has run, or PostgreSQL has since lost its claims."""
    return Claim.objects.filter(name=NAME).values_list("held_at", flat=True).first() or 0


def is_running() -> bool:
    return is_recent(last_seen())


def is_recent(seen: int) -> bool:
    return abs(sql.clock() - seen) < 3 * SECONDS * SECOND
