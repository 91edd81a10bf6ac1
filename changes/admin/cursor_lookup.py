"""Shows what answer a client's URL or cursor gets, using the feed's own view to read it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import urlencode

from django.utils.timesince import timesince

from changes.admin.markup import Link, moment
from changes.admin.pasted import issuers_of, read_pasted
from changes.errors import Refusal
from changes.feeds import Feed, registry
from changes.log import cursors, reading, status
from changes.log.reading import MAX_LIMIT, Page
from changes.models import Epoch, Event, ScopeEntry
from changes.pipeline.environment import describing
from changes.utils.attempts import attempt
from changes.utils.text import many
from changes.views import SEVERAL, FeedView, Query

Fact = tuple[str, Any]
# How many of a scope's newest events are searched for its name.
MOST_TRIED = 20


@dataclass
class Finding:
    refusal: Refusal | None = None
    facts: list[Fact] = field(default_factory=list)


@dataclass
class Lag:
    """The events that a client gets if it reads on until it is caught up."""

    events: int = 0
    # False if the count stopped early.
    is_exact: bool = False
    # The first event's position. None if that event is part of a snapshot.
    first: int | None = None


def look_up(text: str) -> Finding:
    found = Finding()
    try:
        view, query_string, bare_cursor = read_pasted(text)
        found.facts.append(("Feed", view.feed.name))
        if bare_cursor:
            found.facts.append(("Read as", "A cursor alone, with no parameter but its scope"))
            query = _query_for(view, bare_cursor)
        else:
            found.facts.append(("Read as", query_string or "No query"))
            query = _with_own_scope(view, view.query_of(query_string))
        found.facts.append(("Scope", _scope(view.feed, query)))
        found.facts += _origin(view, query)
        cursor = view.cursor_of(query)
        if not cursor:
            found.facts.append(("Cursor", _without_cursor(view, query)))
        elif cursor != cursors.SNAPSHOT:
            found.facts += [("Position", str(cursor.position)), *_epoch(view.feed, cursor.epoch)]
        page = view.read(query)
        found.facts.append(("Answer", f"200, with {many(len(page.events), 'event')}"))
        if cursor or view.cursor_param not in query.params:
            lag = _lag(view, query, page)
            found.facts += [("Standing", _standing(cursor, lag)), *_next_event(view.feed, lag)]
    except Refusal as refusal:
        found.refusal = refusal
    return found


def _with_own_scope(view: FeedView, query: Query) -> Query:
    """Add the cursor's scope to `query`: a scope from `scope_for` does not appear in the URL."""
    cursor = query.params.get(view.cursor_param, "snapshot")
    if query.scope or not view.feed.scope_for or cursor in (view.now, "snapshot"):
        return query
    if not issuers_of(cursor, [view]):
        return query
    own = _query_for(view, cursor)
    return replace(own, params=query.params | own.params, limit=query.limit)


def _origin(view: FeedView, query: Query) -> list[Fact]:
    """The feed and scope that the cursor was issued for, unless they are the query's."""
    text = query.params.get(view.cursor_param, "")
    try:
        cursor, label = cursors.decode(text)
    except Refusal:
        return []
    if label == cursors.decode(view.cursor_text(query, cursor))[1]:
        return []
    views = [view, *(feed.view(feed=feed) for feed in registry.values())]
    if not (issuers := issuers_of(text, views)):
        return [("Cursor's feed", "None that this node declares")]
    issuer = issuers[0]
    facts: list[Fact] = [] if issuer is view else [("Cursor's feed", issuer.feed.name)]
    if label.endswith(SEVERAL):
        return [*facts, ("Cursor's scope", "Several scopes, which it does not name")]
    own = _query_for(issuer, text)
    scope = _scope(issuer.feed, own) if own.scope_key else "The whole feed"
    return [*facts, ("Cursor's scope", scope)]


def _query_for(view: FeedView, cursor: str) -> Query:
    key_start = cursors.decode(cursor)[1].partition(".k")[2]
    if key_start.endswith(SEVERAL):
        raise Refusal(
            "This cursor is for several scopes, and does not say which. Paste it in a URL that"
            " names them all."
        )
    if len(key_start) not in (0, 16) or "." in key_start:
        raise cursors.invalid()
    params = {view.cursor_param: cursor}
    if not key_start:
        return view.query_of(urlencode(params))
    # Number the backlog, which may hold the scope's first event.
    reading.catch_up(view.feed)
    keys = (key_start.ljust(32, "0"), key_start.ljust(32, "f"))
    newest = ScopeEntry.objects.filter(key__range=keys).order_by("-key", "-position")
    # The newest event's record may have been deleted, or have left the scope.
    for entry in (entries := newest[:MOST_TRIED]):
        if scope := attempt(partial(_named, view, entry), None):
            return view.query_of(urlencode(scope | params))
    return Query(params, None, entries[0].key.hex if entries else keys[0], limit=100)


def _named(view: FeedView, entry: ScopeEntry) -> dict[str, str] | None:
    """Find a scope's name and value by describing a record in it. Cursors hold only a digest."""
    feed = view.feed
    event = Event.objects.filter(feed=feed.name, position=entry.position).first()
    with describing(feed):
        records = feed.records_of(event) if event else ()
        changes = [source.describe(record, "created") for source, record in records]
    for change in changes:
        for name, values in change.scopes.items() if change else ():
            for value in values:
                is_it = feed.scope_key(name, value) == entry.key.hex
                if is_it and (text := view.scope_text(name, str(value))):
                    return {name: text}
    return None


def _scope(feed: Feed, query: Query) -> str:
    if query.scope:
        return ", ".join(f"{query.scope}={value}" for value in query.values)
    if query.scope_key:
        return f"One that only the client's {'login' if feed.scope_for else 'URL'} can name"
    return "The whole feed" + ", unless the client's login confines it" * bool(feed.scope_for)


def _epoch(feed: Feed, token: str) -> list[Fact]:
    epochs = Epoch.objects.filter(feed__in=["", feed.name]).order_by("pk")
    if not (epoch := epochs.filter(token=token).first()):
        return [("Epoch", f"{token}, which this database has no record of")]
    if not (after := epochs.filter(pk__gt=epoch.pk).first()):
        return [("Epoch", f"{token}, the present one")]
    ended = f"By {after.started_by}, at {moment(after.started_at)}"
    return [("Epoch", token), ("Ended", ended), ("Reason", after.reason)]


def _without_cursor(view: FeedView, query: Query) -> str:
    name = view.cursor_param
    if name in query.params:
        return f"This URL has no cursor: {name}={view.now} starts at the head on every request."
    said = "This URL has no cursor, so every request starts at the oldest event."
    if any(f"{name}=" in value for value in query.params.values()):
        return f"{said} An & seems to be missing before {name}=."
    return said


def _lag(view: FeedView, query: Query, page: Page) -> Lag:
    """Count the events in `page` and the pages after it, up to about `MOST_COUNTED`."""
    lag, previous = Lag(), None
    # A refusal of a later page only ends the count: the client's own page was answered.
    with suppress(Refusal):
        for pages_left in reversed(range(status.MOST_COUNTED // MAX_LIMIT + 1)):
            if page.events and not lag.events and page.tags is not None:
                lag.first = page.events[0][0]
            lag.events += len(page.events)
            lag.is_exact = not page.has_more
            # Stop at the head too: any writes after it are not numbered yet.
            if lag.is_exact or page.cursor in (page.end, previous) or not pages_left:
                break
            previous = page.cursor
            params = query.params | {view.cursor_param: view.cursor_text(query, page.cursor)}
            page = view.read(replace(query, params=params, limit=MAX_LIMIT, is_count_only=True))
    return lag


def _standing(cursor: cursors.Cursor | None, lag: Lag) -> str:
    events = many(lag.events, "event", or_more=not lag.is_exact)
    if not cursor:
        return f"{events} to read"
    if cursor.place is not None:
        return f"Good, and reading a snapshot, with {events} to go"
    if lag.events:
        return f"Good, {events} behind"
    if lag.is_exact:
        return "Good, and caught up"
    return "Good, with more that is hidden or not yet numbered"


def _next_event(feed: Feed, lag: Lag) -> list[Fact]:
    events = Event.objects.filter(feed=feed.name, position=lag.first) if lag.first else ()
    return [
        ("Next event", Link(f"{it.type}, recorded {timesince(it.recorded)} ago", Event, it.pk))
        for it in events
    ]
