"""Installs triggers, and makes up for whatever was written while they were not right."""

import logging
from collections import deque
from collections.abc import Collection

from django.db import connection, transaction

from changes.feeds import Feed, Source, registry
from changes.log import numbering
from changes.log.baseline import baseline
from changes.log.comparing import repair
from changes.models import Head, OutboxRow, Rewrite
from changes.recovery import epochs
from changes.tracking import triggers
from changes.tracking.captures import Capture, captures
from changes.utils import sql
from changes.utils.ids import digest

logger = logging.getLogger(__name__)


def install_triggers(unmigrated_apps: Collection[str] = ()) -> None:
    """Touches no table whose triggers are right."""
    backend, declared = triggers.backend(), triggers.declared()
    heads = Head.objects.in_bulk()
    for name in backend.installed() - {capture.name for capture in declared}:
        backend.drop(name)
    for capture in filter(triggers.has_table, declared):
        if backend.is_current(capture, capture.stamp):
            continue
        # The table may not match its model yet.
        stamp = (
            triggers.UNFIT if capture.model._meta.app_label in unmigrated_apps else capture.stamp
        )
        if not backend.is_current(capture, stamp):
            with transaction.atomic():
                _install(capture, stamp, heads[capture.source.feed.name])
    for feed in registry.values():
        _drop_untracked(feed)


def level() -> None:
    """Each step is recorded once it is whole, so an interrupted run is taken up by the next."""
    for feed in registry.values():
        known = Head.objects.get(feed=feed.name).sources
        if known is None:
            _take_over(feed)
        for source in feed.sources:
            if known is not None and source.name not in known and _has_table(source):
                deque(baseline(source), 0)
        # A source that is no longer tracked keeps its name, and is compared if it comes back.
        sources = dict.fromkeys(known or (), "")
        sources |= {source.name: _form(source) for source in feed.sources if _has_table(source)}
        if sources != known:
            Head.objects.filter(feed=feed.name).update(sources=sources)
        numbering.number_all(feed)
    _repair_rewritten()


def mend() -> None:
    """Put back triggers that were dropped or disabled since `migrate` installed them."""
    heads = Head.objects.in_bulk()
    if any(head.migrating or head.sources is None for head in heads.values()):
        return
    for capture in triggers.declared():
        source = capture.source
        # While a deployment rolls, the triggers may be those of other code.
        head = heads.get(source.feed.name)
        if not head or (head.sources or {}).get(source.name) != _form(source):
            return
        if triggers.has_table(capture) and not triggers.backend().is_firing(capture):
            logger.error("The triggers on %s were missing or disabled.", capture.table)
            with sql.short_transaction(1):
                _install(capture, capture.stamp, head)
    _repair_rewritten()


def _install(capture: Capture, stamp: str, head: Head) -> None:
    triggers.backend().install(capture, stamp)
    if capture.source.name in (head.sources or ()):
        Rewrite.note(capture.source.label)


def _repair_rewritten() -> None:
    for label in Rewrite.objects.values_list("label", flat=True):
        for feed in registry.values():
            for source in feed.sources:
                if source.label == label and _has_table(source):
                    repair(source)
        Rewrite.objects.filter(label=label).delete()


def _take_over(feed: Feed) -> None:
    """For a feed that has events, and no descriptions to compare its records with."""
    labels = Rewrite.objects.filter(label__in=[source.label for source in feed.sources])
    if rewritten := ", ".join(labels.order_by("label").values_list("label", flat=True)):
        reason = f"A migration changed {rewritten} without events."
        epochs.rotate(by="migrate", reason=reason, feed=feed.name)
    for source in filter(_has_table, feed.sources):
        deque(baseline(source, silently=True), 0)


@transaction.atomic
def _drop_untracked(feed: Feed) -> None:
    tracked = [source.name for source in feed.sources]
    pending = OutboxRow.objects.filter(feed=feed.name).exclude(source__in=tracked)
    if lost := pending.first():
        reason = f"{lost.source} is no longer tracked, and had writes that were not yet events."
        epochs.rotate(by="migrate", reason=reason, feed=feed.name)
        pending.delete()


def _has_table(source: Source) -> bool:
    """Or a view. An unmanaged model may have neither, as in a test database."""
    own = captures(source)[""]
    return triggers.has_table(own) or own.table in connection.introspection.table_names(
        include_views=True
    )


def _form(source: Source) -> str:
    return digest([(c.name, c.table, c.stamp, c.filtered) for c in captures(source).values()])
