from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TypeVar

from django.conf import settings
from django.utils import timezone

T = TypeVar("T")

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# In microseconds, as positions and the database's clock are.
SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR


def in_default_zone(value: T) -> T | datetime:
    """A naive time as Django reads it. Any other value is left as it is."""
    if isinstance(value, datetime) and settings.USE_TZ and timezone.is_naive(value):
        return timezone.make_aware(value, timezone.get_default_timezone())
    return value


def format_time(moment: datetime) -> str:
    """Format a time as readers get it: in UTC, to the millisecond."""
    return f"{iso_format(moment.astimezone(UTC))[:23]}Z"


# Cached, since an event needs its time twice, and the rows of one statement share theirs.
@lru_cache(16)
def iso_format(in_utc: datetime) -> str:
    return in_utc.isoformat("T", "microseconds")


@lru_cache(16)
def time_of(microseconds: int) -> datetime:
    return UNIX_EPOCH + timedelta(microseconds=microseconds)


def model_time_of(microseconds: int) -> datetime:
    """The time as a `DateTimeField` takes it, which is local and naive without `USE_TZ`."""
    at = time_of(microseconds)
    return at if settings.USE_TZ else timezone.make_naive(at, timezone.get_default_timezone())


def microseconds_of(moment: datetime) -> int:
    return (moment.astimezone(UTC) - UNIX_EPOCH) // timedelta(microseconds=1)
