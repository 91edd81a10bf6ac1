"""Tells a backlog that is being worked off from one that is stuck."""

from contextlib import suppress

from django.db import Error, connection

from changes.errors import RetryLater
from changes.feeds import Feed
from changes.log import numbering
from changes.tracking import outbox
from changes.utils import sql
from changes.utils.times import SECOND

STUCK_SECONDS = 10
# Longer than a batch takes.
LAST_CHANCE_SECONDS = 1.0

# For each feed, the oldest row that this process found stuck.
_stuck: dict[str, int] = {}


def check(feed: Feed) -> None:
    """Raises RetryLater if the feed's backlog has not moved for too long."""
    if is_stuck(feed):
        raise RetryLater(
            f"The feed {feed.name} has changes that have waited over {STUCK_SECONDS} s to become "
            "events. The server's log has the cause.",
            seconds=5,
        )


def is_stuck(feed: Feed) -> bool:
    oldest, is_old = _oldest(feed)
    if not is_old:
        return False
    # An old row may have only just committed, so try to number it before calling it stuck.
    # Wait long for the head only the first time.
    if _stuck.get(feed.name) != oldest:
        numbering.try_number(feed, LAST_CHANCE_SECONDS)
    else:
        with suppress(Error):
            numbering.number(feed, numbering.READER_PATIENCE)
    _stuck[feed.name] = oldest
    return _oldest(feed)[0] == oldest


def _oldest(feed: Feed) -> tuple[int, bool]:
    rows = sql.run(
        f"SELECT id, written, position, {sql.CLOCK[connection.vendor]}"
        " FROM changes_outbox JOIN changes_head USING (feed)"
        f" WHERE id = {outbox.OLDEST}",
        {"feed": feed.name},
    )
    for oldest, *times, clock in rows:
        # A time in the future says nothing: the clock has been set back.
        return oldest, not any(-SECOND < clock - at < STUCK_SECONDS * SECOND for at in times)
    return 0, False
