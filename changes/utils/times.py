from datetime import UTC, datetime, timedelta
from functools import lru_cache

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# In microseconds, as positions and the database's clock are.
SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR


def format_time(moment: datetime) -> str:
    return _format_utc(moment.astimezone(UTC))


# The rows that one statement writes share their time.
@lru_cache(16)
def _format_utc(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


@lru_cache(16)
def time_of(microseconds: int) -> datetime:
    return UNIX_EPOCH + timedelta(microseconds=microseconds)


def microseconds_of(moment: datetime) -> int:
    return (moment - UNIX_EPOCH) // timedelta(microseconds=1)
