"""Where a client's cursor stands."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from django.db.models import QuerySet

from changes.feeds import Feed, registry
from changes.log import cursors, reading
from changes.log.status import count
from changes.models import Event, ScopeEntry


@dataclass
class CursorStatus:
    feed: Feed
    cursor: cursors.Cursor
    is_scoped: bool
    # Why it gets 410; empty while it is good.
    expired: str = ""
    behind: int = 0
    next_event: Event | None = None


def cursor_status(text: str) -> CursorStatus:
    """Takes a cursor, or a URL that holds one."""
    text = text.strip().strip("\"'")
    if "?" in text:
        query = dict(parse_qsl(text.partition("?")[2]))
        text = next(filter(None, (query.get(f.view.cursor_param) for f in registry.values())), "")
    cursor, label = cursors.decode(text)
    feed_label, _, key_start = label.partition(".k")
    views = [feed.view(feed=feed) for feed in registry.values()]
    view = next((view for view in views if view.label(None) == feed_label), None)
    if view is None or not re.fullmatch("([0-9a-f]{16})?", key_start):
        raise cursors.invalid()

    status = CursorStatus(view.feed, cursor, is_scoped=bool(key_start))
    if expiry := reading.peek(view.feed, cursor).expiry:
        status.expired = view.explain(expiry)
        return status
    events = Event.objects.filter(feed=view.feed.name)
    keys = (key_start.ljust(32, "0"), key_start.ljust(32, "f"))
    rows: QuerySet[Any] = ScopeEntry.objects.filter(key__range=keys) if key_start else events
    unread = rows.filter(position__gt=cursor.position).order_by(
        *["key"] * bool(key_start), "position"
    )
    status.behind = count(unread)
    if first := unread.first():
        status.next_event = events.filter(position=first.position).first()
    return status
