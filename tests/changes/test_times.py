from datetime import datetime
from zoneinfo import ZoneInfo

from changes.utils.times import format_time


def test_the_two_times_of_a_repeated_hour_stay_apart():
    # Python finds these equal, so a cache must not go by them.
    first = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    assert format_time(first) == "2026-10-25T00:30:00.000Z"
    assert format_time(first.replace(fold=1)) == "2026-10-25T01:30:00.000Z"
