"""What a client's URL or cursor gets. The feed's own view parses it and reads the page."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from django.urls import Resolver404, get_script_prefix, resolve
from django.utils.timesince import timesince

from changes.admin.markup import Link, counted, many, moment
from changes.admin.searching import MOST_CHARACTERS
from changes.errors import Refusal
from changes.feeds import Feed, feed_at, registry
from changes.log import cursors, status
from changes.log.reading import Page
from changes.models import Epoch, Event, ScopeEntry
from changes.pipeline.describing import project_defaults
from changes.views import FeedView, Query

# The path and query, with or without a host, also within a command or a line of a log.
URL = re.compile(r"(?:\w+://[^/\s]*)?(/[^\s\"']*)")


@dataclass
class Finding:
    refusal: Refusal | None = None
    facts: list[tuple[str, Any]] = field(default_factory=list)


def look_up(text: str) -> Finding:
    found, text = Finding(), text.strip().strip("\"'")[:MOST_CHARACTERS]
    try:
        url = URL.search(f"/{text}" if re.match(r"\w+\?", text) else text)
        view, query = _of_url(url[1]) if url else _of_cursor(text.rpartition("=")[2] or text)
        found.facts.append(("Feed", view.feed.name))
        if isinstance(query, str):
            query = view.query_of(query)
        found.facts.append(("Scope", _scope(query)))
        cursor = view.cursor_of(query)
        if cursor and cursor != cursors.SNAPSHOT:
            found.facts += [("Position", str(cursor.position)), *_epoch(view.feed, cursor.epoch)]
        found.facts += _standing(view, query, view.read(query), cursor)
    except Refusal as refusal:
        found.refusal = refusal
    return found


def _of_url(text: str) -> tuple[FeedView, str | Query]:
    with suppress(Resolver404, ValueError):
        url = urlsplit(text)
        path = "/" + unquote(url.path).removeprefix(get_script_prefix()).removeprefix("/")
        if feed := feed_at(resolve(path)):
            return feed.view(feed=feed), url.query
    raise Refusal("No feed of this node is at that path.", code="", status=0)


def _of_cursor(text: str) -> tuple[FeedView, str | Query]:
    feed_label, _, key_start = cursors.decode(text)[1].partition(".k")
    views = [feed.view(feed=feed) for feed in registry.values()]
    view = next((view for view in views if view.label(None) == feed_label), None)
    if view is None or len(key_start) not in (0, 16) or "." in key_start:
        raise cursors.invalid()
    params = {view.cursor_param: text}
    if not key_start:
        return view, urlencode(params)
    keys = (key_start.ljust(32, "0"), key_start.ljust(32, "f"))
    entry = ScopeEntry.objects.filter(key__range=keys).order_by("key", "position").last()
    if entry and (scope := _named(view, entry)):
        return view, urlencode(scope | params)
    return view, Query(params, None, entry.key.hex if entry else keys[0], limit=100)


def _named(view: FeedView, entry: ScopeEntry) -> dict[str, str] | None:
    """A cursor holds only a digest of its scope, so this asks the scope's newest record."""
    feed = view.feed
    event = Event.objects.filter(feed=feed.name, position=entry.position).first()
    for source, record in feed.records_of(event) if event else ():
        with project_defaults():
            change = source.describe(record, "created")
        for name, values in change.scopes.items() if change else ():
            for value in values:
                is_it = feed.scope_key(name, value) == entry.key.hex
                if is_it and (text := view.scope_text(name, str(value))):
                    return {name: text}
    return None


def _scope(query: Query) -> str:
    if query.scope:
        return f"{query.scope}={query.params[query.scope]}"
    return "One that only the client's URL can name" if query.scope_key else "The whole feed"


def _epoch(feed: Feed, token: str) -> list[tuple[str, Any]]:
    epochs = Epoch.objects.filter(feed__in=["", feed.name]).order_by("pk")
    if not (epoch := epochs.filter(token=token).first()):
        return [("Epoch", f"{token}, which this database has no record of")]
    if not (after := epochs.filter(pk__gt=epoch.pk).first()):
        return [("Epoch", f"{token}, the present one")]
    ended = f"By {after.started_by}, at {moment(after.started_at)}"
    return [("Epoch", token), ("Ended", ended), ("Reason", after.reason)]


def _standing(
    view: FeedView, query: Query, page: Page, cursor: cursors.Cursor | None
) -> list[tuple[str, Any]]:
    answer = ("Answer", f"200, with {many(len(page.events), 'event')}")
    if cursor and cursor.place is not None:
        return [answer, ("Standing", "Good, and reading a snapshot")]
    if not (page.events or page.has_more):
        return [answer, ("Standing", "Good, and caught up")]
    start = cursor.position if cursor else page.floor if page.events else page.cursor.position
    unread = status.unread(
        view.feed.name, query.scope_key, start, status.served(page.serves_test_events)
    )
    if not (behind := max(status.count(unread), len(page.events))):
        return [answer, ("Standing", "Good, with more that is hidden or not yet numbered")]
    events = Event.objects.filter(feed=view.feed.name)
    facts = [answer, ("Standing", f"Good, {counted(behind, 'event')} behind")]
    if event := (events.filter(position=page.events[0][0]) if page.events else unread).first():
        text = f"{event.type}, recorded {timesince(event.recorded)} ago"
        return [*facts, ("Next event", Link(text, Event, event.pk))]
    return facts
