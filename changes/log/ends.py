"""Looks at all feeds in one statement, so that an idle process costs the same for any number."""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from changes.backends import backend, page_query
from changes.errors import being_restored
from changes.feeds import Feed, registry
from changes.log import due_work, numbering
from changes.log.cursors import Cursor
from changes.pipeline import deploys
from changes.utils import sql


class End(NamedTuple):
    """The parts of a `Page` that tell whether there is anything to do."""

    feed: Feed
    # The cursor of the head.
    cursor: Cursor
    backlog: bool
    needs_attention: bool


def read() -> dict[str, End]:
    """By name, for each declared feed that `migrate` has installed."""
    with backend.transactions.unserialized():
        rows = sql.run(_statement())
    found = {}
    for name, epoch, position, tag, backlog, code, has_due_work, is_whole in rows:
        if not is_whole:
            raise being_restored()
        if feed := registry.get(name):
            needs_attention = has_due_work or not deploys.is_in_charge(feed, code)
            found[name] = End(feed, Cursor(epoch, position, tag), backlog, needs_attention)
    return found


def attend_to(end: End, timeout: float = numbering.TIMEOUT) -> bool:
    """Start what is due, and number a batch if the head is free. True if more is waiting."""
    if end.needs_attention:
        due_work.start(end.feed)
    return end.backlog and numbering.try_number(end.feed, timeout)


def have_moved(heads: Mapping[str, int]) -> bool:
    """Whether any of these feeds has a backlog, or a head at another position."""
    if not heads:
        return False
    with backend.transactions.unserialized():
        return sql.run(_sum_statement(tuple(heads))) != [(sum(heads.values()),)]


@cache
def _statement() -> str:
    return f"""SELECT feed, (SELECT token FROM changes_epoch WHERE feed IN ('', changes_head.feed)
            ORDER BY id DESC LIMIT 1), position, tag, {_has_backlog()}, code,
        {page_query.has_due_work()}, (SELECT {backend.load_state.IS_WHOLE}) FROM changes_head"""


@lru_cache(maxsize=16)
def _sum_statement(feeds: tuple[str, ...]) -> str:
    return f"""SELECT sum(CASE WHEN {_has_backlog()} THEN -1 ELSE position END) FROM changes_head
        WHERE feed IN ({", ".join(map(sql.literal, feeds))})"""


def _has_backlog() -> str:
    return backend.outbox.HAS_BACKLOG % {"feed": "changes_head.feed"}
