"""Detects a backlog that is stuck, as opposed to one that is being numbered."""

from changes.backends import backend
from changes.errors import RetryLater
from changes.feeds import Feed
from changes.log import numbering
from changes.utils import sql
from changes.utils.times import SECOND

STUCK_SECONDS = 10
# How long to wait for the head before calling a backlog stuck. It is longer than a batch takes.
LAST_CHANCE_SECONDS = 1.0

# For each feed, the oldest row that this process found stuck.
_stuck: dict[str, int] = {}


class Stuck(RetryLater):
    pass


def check(feed: Feed) -> None:
    """Raises Stuck if the feed's backlog has not moved for too long."""
    if is_stuck(feed):
        raise Stuck(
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
    is_known = _stuck.get(feed.name) == oldest
    numbering.try_number(feed, numbering.READER_TIMEOUT if is_known else LAST_CHANCE_SECONDS)
    _stuck[feed.name] = oldest
    return _oldest(feed)[0] == oldest


def next_commit(feed: Feed) -> tuple[int, int] | None:
    """The next write's id, and when it was committed."""
    with backend.transactions.unserialized():
        # Ask for more than one, since a ticket whose rows are gone counts towards the limit.
        batch = backend.outbox.next_batch(feed.name, 20)
    return (batch.writes[0].id, batch.committed_at(batch.writes[0])) if batch.writes else None


def _oldest(feed: Feed) -> tuple[int, bool]:
    """The next write's id, and whether it and the head are both older than `STUCK_SECONDS`."""
    if not (found := next_commit(feed)):
        return 0, False
    query = f"SELECT position, {backend.dialect.CLOCK} FROM changes_head WHERE feed = %s"
    [(position, clock)] = sql.run(query, [feed.name])
    # A time in the future counts as old, since the clock has been set back.
    ages = (clock - found[1], clock - position)
    return found[0], not any(-SECOND < age < STUCK_SECONDS * SECOND for age in ages)
