"""There is one writer at a time, so ids are in commit order and every ticket is zero."""

from typing import Any

from django.db import connection
from django.db.models import F

from changes.capture.outbox import BATCH_BYTES, Batch, Write

# Images are read as bytes, since SQLite may hold text that is not UTF-8.
FIELDS = """id, source, link, operation, row_key, CAST(old_image AS BLOB), CAST(new_image AS BLOB),
    stamp, unsure, described, written, ticket, held_by, xact, context"""
QUEUED = "FROM changes_outbox WHERE feed = %(feed)s AND held_by = 0 AND ticket = 0"
HAS_BACKLOG = f"EXISTS (SELECT 1 {QUEUED})"
NEXT_WRITES = f"SELECT {FIELDS} {QUEUED} ORDER BY id LIMIT %(most)s"


def table() -> str:
    return "changes_outbox"


def ticket(feed: str) -> str:
    return "0"


def next_batch(feed: str, most: int) -> Batch:
    writes, size = list[Write](), 0
    with connection.cursor() as cursor:
        cursor.execute(NEXT_WRITES, {"feed": feed, "most": most})
        for write in map(Write._make, cursor):
            writes.append(write)
            if (size := size + write.size) >= BATCH_BYTES:
                break
    return Batch(writes, is_cut=len(writes) == most or size >= BATCH_BYTES)


def close_ticket(feed: str) -> None:
    """This transaction's writes are the last already."""


def in_commit_order() -> Any:
    return F("id")


def mend_order() -> None:
    """Nothing can be missing."""
