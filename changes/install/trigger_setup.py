"""Installs triggers, and notes each source whose writes may have passed unseen."""

import logging
from collections.abc import Collection

from django.db import transaction

from changes.backends import backend
from changes.capture import noticed, triggers
from changes.capture.tables import UNFIT, Capture, captures, form_of
from changes.feeds import registry
from changes.install import drift
from changes.models import Head, Rewrite
from changes.pipeline import deploys
from changes.recovery import epochs
from changes.utils import catalog_cache, sql

logger = logging.getLogger(__name__)


def install_triggers(unmigrated_apps: Collection[str]) -> None:
    """Install or update the declared triggers. Tables whose triggers are right are left alone."""
    declared = triggers.declared()
    heads = Head.objects.in_bulk()
    backend.outbox.mend_order()
    for name in backend.triggers.installed() - {capture.name for capture in declared}:
        backend.triggers.drop(name)
    for capture in filter(triggers.has_table, declared):
        # The table may not match its model yet.
        behind = capture.model._meta.app_label in unmigrated_apps
        schema_hash = UNFIT if behind else capture.schema_hash
        if not _is_current(capture, schema_hash):
            with transaction.atomic():
                backend.transactions.limit_idleness()
                _install(capture, schema_hash, heads[capture.source.feed.name])
    drift.forget_undeclared()
    drift.note_changes()


def put_back_triggers() -> None:
    """Reinstall lost triggers and look for drift, if `migrate` installed these declarations."""
    if not is_installed():
        return
    noticed.load()
    for capture in filter(triggers.has_table, triggers.declared()):
        # Leave UNFIT triggers alone: only `migrate` knows when a table matches its model again.
        if not (_is_current(capture, UNFIT) or triggers.must_wait(capture)):
            with backend.transactions.short(sql.LOCK_SECONDS):
                # Check again under the lock, so as not to undo another release's `migrate`.
                [head] = epochs.lock_heads(capture.source.feed.name)
                noticed.load()
                catalog_cache.discard()
                if not is_installed() or capture not in captures(capture.source).values():
                    return
                _install(capture, capture.schema_hash, head)
    backend.outbox.mend_order()
    drift.note_changes()


def is_installed() -> bool:
    """Whether `migrate` has finished, with the declarations that this code has."""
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
    return any(backend.triggers.is_current(capture, one) for one in hashes)


def _install(capture: Capture, schema_hash: str, head: Head) -> None:
    was_firing = backend.triggers.is_firing(capture)
    with drift.replacing_triggers(capture):
        backend.triggers.install(capture, schema_hash)
    if capture.source.name in (head.sources or ()) and not was_firing:
        logger.error("The triggers on %s were missing or disabled.", capture.table)
        Rewrite.note(capture.source.label, head.feed)
