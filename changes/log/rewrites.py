"""Runs the repairs that a `Rewrite` asks for, and shows their progress."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection
from django.db.models import QuerySet

from changes import claims
from changes.backends import backend
from changes.capture import triggers
from changes.capture.tables import captures
from changes.claims import NamedClaim
from changes.feeds import Source, registry
from changes.log.repairs import repair
from changes.models import Head, Rewrite
from changes.pipeline import deploys
from changes.recovery import epochs
from changes.utils import sql
from changes.utils.chunks import Advance
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# Seconds between progress reports and log lines. A repair silent for `SILENCE` is begun again.
REPORT_SECONDS, LOG_SECONDS, SILENCE = 1, 30, 20 * SECOND
# How long a repair waits for a locked database before it begins.
CLAIM_SECONDS = 30


def repair_noted(*, in_migrate: bool = False) -> None:
    """Run each requested repair. Its `Rewrite` is deleted last, so an interrupted one reruns."""
    repaired = set[Source]()
    for note in Rewrite.objects.order_by("label"):
        every = (source for feed in registry.values() for source in feed.sources)
        sources = [source for source in every if note.covers(source.label, source.feed.name)]
        # Check after reading the note, so that a later deploy's note has another token.
        if not (in_migrate or (sources and may_repair(sources))):
            continue
        with claims.claimed(f"repair {note.label}", SILENCE, CLAIM_SECONDS) as claim:
            if not (in_migrate or (claim and _stored(note).update(compared=0))):
                continue
            with _reporting(note, claim, in_migrate) as advance:
                for source in filter(has_table, sources):
                    if source not in repaired:
                        _repair(source, advance)
                        repaired.add(source)
            _stored(note).delete()


def has_table(source: Source) -> bool:
    """Whether the source has a table or a view. An unmanaged model may not, as in tests."""
    own = captures(source)[""]
    return triggers.has_table(own) or own.table in connection.introspection.table_names(
        include_views=True
    )


def may_repair(sources: list[Source]) -> bool:
    """Whether this code is in charge of the sources' feeds, and no `migrate` or load is running."""
    heads, clock = Head.objects.in_bulk(), sql.clock()
    return not backend.load_state.is_under_way() and all(
        (head := heads.get(source.feed.name)) and deploys.is_settled(head, source.feed, clock)
        for source in sources
    )


def _stored(note: Rewrite) -> QuerySet[Rewrite]:
    """The note's row. Empty if the repair was done, or requested again, since `note` was read."""
    return Rewrite.objects.filter(label=note.label, token=note.token)


@contextmanager
def _reporting(note: Rewrite, claim: NamedClaim | None, in_migrate: bool) -> Iterator[Advance]:
    """Shows a repair's progress on the status page, and a long one's in the log."""
    compared, reported_at = 0, time.monotonic()
    logged_at = reported_at

    def advance(count: int) -> None:
        nonlocal compared, reported_at, logged_at
        compared += count
        if (now := time.monotonic()) - reported_at > REPORT_SECONDS:
            reported_at = now
            _stored(note).update(compared=compared)
            if claim:
                claim.renew()
            if in_migrate:
                deploys.prolong_roll_out()
        if now - logged_at > LOG_SECONDS:
            logged_at = now
            logger.warning("The repair of %s has compared %d records.", note, compared)

    try:
        yield advance
    except deploys.Outdated:
        _stored(note).update(compared=None)
        raise


def _repair(source: Source, advance: Advance) -> None:
    # With neither descriptions nor all events, there is nothing to compare the records with.
    if source.append_only and Head.objects.get(feed=source.feed.name).pruned:
        reason = f"{source.label} may have been written without events."
        epochs.rotate(by="migrate", reason=reason, feed=source.feed.name)
    else:
        repair(source, advance)
