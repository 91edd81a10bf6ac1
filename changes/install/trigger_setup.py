"""Installs triggers, and notes each source whose writes may have passed unseen."""

import logging
from collections.abc import Collection

from django.db import connection, transaction

from changes.capture import queue, tickets, triggers
from changes.capture.tables import UNFIT, Capture, captures, form_of
from changes.feeds import registry
from changes.install import drift, sequences
from changes.models import Head, Rewrite
from changes.pipeline import deploys
from changes.recovery import epochs
from changes.utils import sql

logger = logging.getLogger(__name__)


def install_triggers(unmigrated_apps: Collection[str]) -> None:
    """Touches no table whose triggers are right."""
    backend, declared = triggers.backend(), triggers.declared()
    heads = Head.objects.in_bulk()
    _put_back_tickets()
    for name in backend.installed() - {capture.name for capture in declared}:
        backend.drop(name)
    for capture in filter(triggers.has_table, declared):
        # The table may not match its model yet.
        behind = capture.model._meta.app_label in unmigrated_apps
        schema_hash = UNFIT if behind else capture.schema_hash
        if not _is_current(capture, schema_hash):
            with transaction.atomic():
                _install(capture, schema_hash, heads[capture.source.feed.name])
    drift.forget_undeclared()
    drift.note_changes()


def put_back_triggers() -> None:
    """Also looks for drift. It does nothing unless the last `migrate` had this code's tables."""
    if not is_installed():
        return
    for capture in filter(triggers.has_table, triggers.declared()):
        # Only `migrate` knows when a table matches its model again, so UNFIT stays.
        if not _is_current(capture, UNFIT):
            with sql.short_transaction(1):
                # Or it could undo what another release's `migrate` has just installed.
                [head] = epochs.lock_heads(capture.source.feed.name)
                if not is_installed():
                    return
                _install(capture, capture.schema_hash, head)
    _put_back_tickets()
    drift.note_changes()


def is_installed() -> bool:
    """Whether `migrate` has ended, and did so with the declarations that this code has."""
    heads, clock = Head.objects.in_bulk(), sql.clock()
    for feed in registry.values():
        head = heads.get(feed.name)
        if not (head and head.is_migrated(clock) and deploys.has_its_declaration(head, feed)):
            return False
        for source in feed.sources:
            is_other = (head.sources or {}).get(source.name) != form_of(source)
            if is_other and triggers.has_table(captures(source)[""]):
                return False
    return True


def _is_current(capture: Capture, other_hash: str) -> bool:
    hashes = dict.fromkeys([capture.schema_hash, other_hash])
    return any(triggers.backend().is_current(capture, one) for one in hashes)


def _install(capture: Capture, schema_hash: str, head: Head) -> None:
    was_firing = triggers.backend().is_firing(capture)
    with drift.replacing_triggers(capture):
        triggers.backend().install(capture, schema_hash)
    if capture.source.name in (head.sources or ()) and not was_firing:
        logger.error("The triggers on %s were missing or disabled.", capture.table)
        Rewrite.note(capture.source.label, head.feed)


def _put_back_tickets() -> None:
    """Without them, a record's writes may be numbered out of order, which only a repair mends."""
    if connection.vendor == "sqlite":
        return
    with sql.short_transaction(sql.IDLE_SECONDS):
        were_missing = tickets.install()
        for feed in registry.values():
            if queue.recover_stranded(feed.name) or were_missing:
                logger.error("The feed %s had writes whose commit order was lost.", feed.name)
                Head.objects.filter(feed=feed.name).update(watermark=None)
                for source in feed.sources:
                    Rewrite.note(source.label, feed.name)
    sequences.catch_up()
