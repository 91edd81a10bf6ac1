"""Installs triggers, and notes each source whose writes may have passed unseen."""

import logging
from collections.abc import Collection

from django.db import transaction

from changes.feeds import Source
from changes.models import Head, Rewrite
from changes.tracking import triggers
from changes.tracking.captures import Capture, captures, columns_digest
from changes.utils import sql
from changes.utils.ids import digest

logger = logging.getLogger(__name__)


def install_triggers(unmigrated_apps: Collection[str]) -> None:
    """Touches no table whose triggers are right."""
    backend, declared = triggers.backend(), triggers.declared()
    heads = Head.objects.in_bulk()
    for name in backend.installed() - {capture.name for capture in declared}:
        backend.drop(name)
    for capture in filter(triggers.has_table, declared):
        # The table may not match its model yet.
        behind = capture.model._meta.app_label in unmigrated_apps
        stamp = triggers.UNFIT if behind else capture.stamp
        if not any(backend.is_current(capture, one) for one in {capture.stamp, stamp}):
            with transaction.atomic():
                _install(capture, stamp, heads[capture.source.feed.name])


def put_back_triggers() -> bool:
    """Those dropped or disabled since `migrate`. Returns False while other code is in charge."""
    heads, clock = Head.objects.in_bulk(), sql.clock()
    for capture in triggers.declared():
        source, head = capture.source, heads.get(capture.source.feed.name)
        if not head or head.sources is None or clock < head.migrating_until:
            return False
        if not triggers.has_table(capture):
            continue
        if head.sources.get(source.name) != form_of(source):
            return False
        if not triggers.backend().is_firing(capture):
            logger.error("The triggers on %s were missing or disabled.", capture.table)
            with sql.short_transaction(1):
                _install(capture, capture.stamp, head)
    return True


def form_of(source: Source) -> str:
    """Changes with whatever in a declaration bears on its triggers or its descriptions."""
    tables = [
        (c.name, c.table, c.stamp, columns_digest(c.watched)) for c in captures(source).values()
    ]
    return digest(tables, source.key, sorted(source.feed.scopes), source.append_only)


def _install(capture: Capture, stamp: str, head: Head) -> None:
    triggers.backend().install(capture, stamp)
    if capture.source.name in (head.sources or ()):
        Rewrite.note(capture.source.label)
