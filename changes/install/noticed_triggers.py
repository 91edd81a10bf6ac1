"""Installs the triggers for what a describe function was seen to read, and asks for a repair."""

import logging
from typing import Any

from django.db import Error, connection
from django.dispatch import receiver

from changes.backends import backend
from changes.capture import noticed, triggers
from changes.capture.noticed import FOLLOWED, Noticed, Read
from changes.capture.tables import Capture, captures_with
from changes.feeds import Feed, Source, registry
from changes.install import drift
from changes.log import noticing
from changes.models import Rewrite
from changes.pipeline import deploys
from changes.recovery import epochs, identity
from changes.utils import catalog_cache, sql

logger = logging.getLogger(__name__)


@receiver(noticing.reads_stored)
def follow_at_once(feed: Feed, **kwargs: Any) -> None:
    # In a caller's transaction, the tables would stay locked until that ends.
    if connection.get_autocommit() or identity.is_test_run():
        follow(feed)


def follow_all() -> None:
    noticed.load()
    for feed in registry.values():
        follow(feed)


def follow(feed: Feed) -> None:
    """A read whose trigger cannot be installed now is tried again by the next call."""
    for source in feed.sources:
        for read in noticed.of(source).unfollowed:
            reads = noticed.of(source).followed | {read}
            try:
                if not any(map(triggers.must_wait, _lacking(source, reads))):
                    _change_state(source, read, FOLLOWED)
            except Error as error:
                _note_failure(source, read, error)


def _note_failure(source: Source, read: Read, error: Error) -> None:
    try:
        noticed.load()
        reason = str(error).partition("\n")[0][:200]
        if not sql.lost_race(error) and noticed.of(source).states.get(read) != reason:
            logger.warning("The feed %s cannot follow %s: %s", source.feed.name, read, reason)
            _change_state(source, read, reason)
    except Error as further:
        if not sql.lost_race(further):
            raise


def _change_state(source: Source, read: Read, state: str) -> None:
    feed = source.feed
    # The wait is short, since the table's writers queue behind it.
    with backend.transactions.short(sql.LOCK_SECONDS):
        heads = epochs.lock_heads(feed.name)
        if not any(deploys.is_settled(head, feed, sql.clock()) for head in heads):
            return
        stored = noticing.stored_reads(feed)
        if (before := Noticed.of(stored.get(source.name, {}))).states.get(read) in (None, FOLLOWED):
            return
        if state == FOLLOWED:
            _install(source, before.followed | {read})
        stored[source.name][str(read)] = state
        noticing.store(feed, stored)


def _lacking(source: Source, reads: frozenset[Read]) -> list[Capture]:
    there = filter(triggers.has_table, captures_with(source, reads).values())
    return [it for it in there if not triggers.is_current(it)]


def _install(source: Source, reads: frozenset[Read]) -> None:
    catalog_cache.discard()
    for capture in _lacking(source, reads):
        with drift.replacing_triggers(capture):
            backend.triggers.install(capture, capture.schema_hash)
    if source.feed.snapshot:
        Rewrite.note(source.label, source.feed.name)
