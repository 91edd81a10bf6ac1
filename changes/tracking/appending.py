"""Appends events in the writer's own transaction, under no shared lock."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC

from django.conf import settings
from django.db import connection, connections, transaction
from django.utils import timezone

from changes.errors import UntrackedWrite
from changes.feeds import Change, Source
from changes.log import numbering
from changes.models import Audience, Event
from changes.utils import bulk
from changes.utils.ids import new_id
from changes.utils.json import to_json

COLUMNS = (
    *("uid", "feed", "type", "audience", "occurred_at"),
    *("record_type", "record_id", "subject", "scope_keys", "payload"),
)
AUDIENCES = frozenset(Audience.values)


class Appended(threading.local):
    """The feeds that this thread has appended to and not yet numbered."""

    def __init__(self) -> None:
        self.feeds: set[str] = set()
        self.helper: ThreadPoolExecutor | None = None


_appended = Appended()


def append(source: Source, changes: Iterable[tuple[str, Change | None]]) -> int:
    """Store an event for each (record id, change), and number them once they have committed."""
    if not connection.in_atomic_block:
        raise UntrackedWrite("Append events inside the transaction that writes their records.")
    feed, label = source.feed, source.label
    adapt_time = connection.ops.adapt_datetimefield_value
    rows = []
    for record_id, change in changes:
        if change is None:
            continue
        if change.audience not in AUDIENCES:
            raise ValueError(f"The audience {change.audience!r} is not one of {Audience.values}.")
        uid, at = new_id("evt"), change.occurred_at or timezone.now()
        payload = to_json(feed.view.payload(uid, at.astimezone(UTC), change)).decode()
        # Only a pre-rendered orjson.Fragment could bring one, as white space.
        payload = payload.replace("\n", " ")
        stored_at = adapt_time(at if settings.USE_TZ else at.astimezone().replace(tzinfo=None))
        subject = str(next(iter(change.subject.values()), ""))
        keys = " ".join(feed.scope_keys(change))
        what = (uid, feed.name, change.type, str(change.audience), stored_at)
        rows.append((*what, label, record_id, subject, keys, payload))
    if rows:
        bulk.insert(Event._meta.db_table, COLUMNS, rows)
        _appended.feeds.add(feed.name)
        # One callback per append, since a savepoint's rollback drops those made inside it.
        transaction.on_commit(_number_appended, robust=True)
    return len(rows)


@contextmanager
def numbering_aside() -> Iterator[None]:
    """For bulk work: PostgreSQL numbers one chunk while this thread prepares the next."""
    with ThreadPoolExecutor(1) as helper:
        # SQLite has one writer at a time, so nothing would overlap.
        _appended.helper = helper if connection.vendor == "postgresql" else None
        try:
            yield
        finally:
            _appended.helper = None
            helper.submit(connections.close_all)


def _number_appended() -> None:
    while _appended.feeds:
        if _appended.helper:
            _appended.helper.submit(numbering.try_number, _appended.feeds.pop())
        else:
            numbering.try_number(_appended.feeds.pop())
