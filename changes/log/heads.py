"""Reads and locks a feed's head."""

import secrets
from typing import NamedTuple

from changes.backends import backend
from changes.backends.base import HeadVersion
from changes.feeds import Feed
from changes.models import Head, Snapshot
from changes.utils import sql


class HeadState(NamedTuple):
    """Columns of a `Head`, and the database's clock when they were read."""

    revision: int
    position: int
    reserved: int
    code: str
    snapshot: int
    tag: int
    extras_after: int | None
    migrating_until: int
    yield_at: int | None
    retry_at: int | None
    dropped_at: int | None
    # Both JSON.
    slow_seconds: str | None
    reads: str | None
    # Whether every record that readers hold has a latest description.
    knows_all: bool
    clock: int

    @property
    def version(self) -> HeadVersion:
        return HeadVersion._make(self[:5])

    @property
    def is_filling(self) -> bool:
        return self.snapshot != Snapshot.WHOLE

    @property
    def is_migrating(self) -> bool:
        return self.clock < self.migrating_until


def read(feed: Feed, lock: str = "") -> HeadState | None:
    """None while the database is being restored."""
    rows = sql.run(
        f"""SELECT revision, position, reserved, code, snapshot, tag, extras_after, migrating_until,
            yield_at, retry_at, dropped_at, CAST(slow_seconds AS text), CAST(reads AS text),
            sources IS NOT NULL, {backend.dialect.CLOCK}
        FROM changes_head WHERE feed = %s AND {backend.load_state.IS_WHOLE} {lock}""",
        [feed.name],
    )
    return HeadState._make(rows[0]) if rows else None


def lock(feed: Feed) -> HeadState | None:
    return read(feed, backend.dialect.LOCK_ROW)


def new_revision() -> int:
    """Random, since a counter would repeat itself after a restore."""
    return secrets.randbits(63)


def revise(feed: str, **values: object) -> None:
    """Call it under the head's lock after changing what a batch reads."""
    Head.objects.filter(feed=feed).update(revision=new_revision(), **values)
