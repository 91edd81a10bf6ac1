"""Finds a feed's request in what an operator pastes: a URL, a command, JSON or a line of a log."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from django.urls import Resolver404, get_script_prefix, resolve

from changes.errors import Refusal
from changes.feeds import feed_at, registry
from changes.log import cursors
from changes.views import FeedView

MOST_CHARACTERS = 8192
QUOTES = {'"': '"', "'": "'", "<": ">"}
# A word that may be a URL up to its query, with the quote before it.
WORD = re.compile(r"""(?P<quote>["'<]?)(?P<start>[^\s"'<>(=?#]+)(?P<query>\?)?""")
HOST = re.compile(r"(localhost|[^/]*[.:][^/]*)(?=/)")
# How a request line ends, as in an access log.
PROTOCOL = re.compile(r" HTTP/\d")
PARAMETER = re.compile(r"\??([\w-]+)=")
# A possible cursor. Text followed by padding or an escape is not a cursor as it was issued.
TOKEN = re.compile(r"[\w-]{20,}+(?![=%])")


class Pasted(NamedTuple):
    view: FeedView
    # One of these two is given.
    query: str = ""
    bare_cursor: str = ""


def read_pasted(text: str) -> Pasted:
    if len(text) > MOST_CHARACTERS:
        raise _unclear(f"This is over {MOST_CHARACTERS:,} characters. Paste only the URL.")
    text = _unescaped(text.strip())
    if text[1:] and QUOTES.get(text[0]) == text[-1] and text[-1] not in text[1:-1]:
        text = text[1:-1]
    views = [feed.view(feed=feed) for feed in registry.values()]
    found = _cursors_in(text)
    name = start[1] if (start := PARAMETER.match(text)) else None
    if found and text == f"{name}={found[0]}":
        return Pasted(_view_of(found[0], views), bare_cursor=found[0])
    if text.startswith("?") or any(name in view.parameter_names() for view in views):
        return _of_query(text.removeprefix("?"), views)
    urls = [it for it in WORD.finditer(text) if it["query"] or "/" in it["start"]]
    for url in urls:
        if view := _view_at(url["start"]):
            return Pasted(view, _query_after(url, view.feed.scopes))
    if any(url["query"] for url in urls) or (urls and not found):
        raise _unclear("No feed of this node is at that path.")
    if name and "&" in text:
        return _of_query(text, views)
    if found[1:]:
        raise _unclear(f"This holds {len(found)} cursors. Paste one.")
    if not found:
        raise cursors.invalid()
    return Pasted(_view_of(found[0], views), bare_cursor=found[0])


def _unclear(message: str) -> Refusal:
    """A refusal of the pasted text. It has no code, since no client would get it."""
    return Refusal(message, code="", status=0)


def _unescaped(text: str) -> str:
    """Remove the escapes that JSON encoders and shells put into URLs."""
    return re.sub(r"\\([/?&=])", r"\1", text.replace("\\u0026", "&"))


def _cursors_in(text: str) -> list[str]:
    found = []
    for token in dict.fromkeys(TOKEN.findall(text)):
        with suppress(Refusal):
            cursors.decode(token)
            found.append(token)
    return found


def issuers_of(cursor: str, views: list[FeedView]) -> list[FeedView]:
    label = cursors.decode(cursor)[1].partition(".k")[0]
    return [view for view in views if view.label(None) == label]


def _view_of(cursor: str, views: list[FeedView]) -> FeedView:
    if not (issuers := issuers_of(cursor, views)):
        raise cursors.invalid()
    return issuers[0]


def _of_query(query: str, views: list[FeedView]) -> Pasted:
    """Find a query's feed: the issuer of its cursor, or else the best match for its parameters."""
    fitting = [view for cursor in _cursors_in(query)[:1] for view in issuers_of(cursor, views)]
    if not fitting:
        names = {name for name, _ in parse_qsl(query, keep_blank_values=True)}
        known = {view: len(names.intersection(view.parameter_names())) for view in views}
        fitting = [view for view in views if known[view] == max(known.values())]
    if len(fitting) != 1:
        raise _unclear("This query does not show which feed it is for. Paste it with its path.")
    [view] = fitting
    return Pasted(view, _cut(PROTOCOL.split(query)[0], view.feed.scopes, is_delimited=True))


def _view_at(start: str) -> FeedView | None:
    for path in _paths(start):
        with suppress(Resolver404):
            path = "/" + unquote(path).removeprefix(get_script_prefix()).removeprefix("/")
            if feed := feed_at(resolve(path)):
                view: FeedView = feed.view(feed=feed)
                return view
    return None


def _paths(start: str) -> Iterator[str]:
    """The possible paths of a URL that may lack its scheme, host or first slash."""
    if "://" in start:
        with suppress(ValueError):
            yield urlsplit(start).path
        return
    yield "/" + start.removeprefix("/")
    if host := HOST.match(start):
        yield start[host.end() :]


def _query_after(url: re.Match[str], scopes: Collection[str]) -> str:
    if not url["query"]:
        return ""
    rest, *after = PROTOCOL.split(url.string[url.end() :])
    if quote := url["quote"]:
        rest = rest.partition(QUOTES[quote])[0]
    if quote or after or url.start() == 0:
        return _cut(rest, scopes, is_delimited=True)
    # The URL is inside a sentence or a log field, so strip any punctuation after it.
    return _cut(rest, scopes, is_delimited=False).rstrip(".,;)\"'")


def _cut(text: str, scopes: Collection[str], *, is_delimited: bool) -> str:
    """Cut a query at white space, except inside a scope's value, such as a two-word topic.

    Unless `is_delimited` says that `text` ends with the query, such a value needs an `&` after it.
    """
    pairs = text.partition("#")[0].split("&")
    for number, pair in enumerate(pairs, 1):
        is_closed = is_delimited or number < len(pairs)
        if not (is_closed and pair.partition("=")[0] in scopes) and (end := re.search(r"\s", pair)):
            return "&".join([*pairs[: number - 1], pair[: end.start()]])
    return "&".join(pairs)
