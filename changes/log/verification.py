"""Finds where records, events, scopes and heads disagree."""

from collections.abc import Generator, Iterator
from uuid import UUID

from django.db import DatabaseError
from django.db.models import Exists, Max, OuterRef

from changes.backends import backend
from changes.capture import noticed, outbox, triggers
from changes.errors import Refusal
from changes.feeds import Feed, Source, registry
from changes.log import backlog, due_work, numbering, outages, retries
from changes.log.repairs import Fault, Finding, findings
from changes.models import Description, Event, Head, HeldRecord, Rewrite, ScopeEntry
from changes.pipeline import affected_records, deploys
from changes.pipeline.environment import describing
from changes.pipeline.events import fit_id
from changes.pipeline.history import announced
from changes.utils.chunks import CHUNK, Advance, chunks
from changes.utils.times import format_time, time_of


def problems(advance: Advance) -> Iterator[str]:
    yield from (f"{fault} Run migrate." for fault in triggers.faults())
    for feed in registry.values():
        yield from _check_backlog(feed)
    with backend.transactions.snapshot():
        heads = Head.objects.in_bulk()
        entries = 0
        for head in heads.values():
            yield from _check_head(head)
            entries += yield from _check_scopes(head.feed, advance)
        if (stray := ScopeEntry.objects.count() - entries) > 0:
            yield f"{stray} scope entries belong to no event."
        for feed in registry.values():
            if feed.name not in heads:
                yield f"{feed.name}: the feed has no head. Run migrate."
                continue
            yield from _check_held(feed)
            if reason := deploys.why_outdated(heads[feed.name], feed):
                yield f"{feed.name}: this code cannot check its records. {reason}"
                continue
            for source in feed.sources:
                yield from _check_records(source, advance)


def wrong_records(source: Source, advance: Advance) -> Iterator[Finding]:
    """Those that readers have wrong, with no write on its way. Call it in a database snapshot."""
    reported = set(Fault) - {Fault.OLD_DELETION}
    awaits_repair = any(it.covers(source.label, source.feed.name) for it in Rewrite.objects.all())
    if not (source.feed.snapshot or source.exact or awaits_repair):
        reported -= {Fault.DIFFERENT, Fault.GONE}
    noticed.load()
    pending = _pending_rows(source)
    for found in findings(source, advance):
        yield from (it for it in found if it.fault in reported and it.row_id not in pending)


def _check_backlog(feed: Feed) -> Iterator[str]:
    try:
        due_work.try_to_run(feed, retries.QUICK)
        numbering.number_all(feed, numbering.TIMEOUT)
    except DatabaseError as error:
        if backlog.is_stuck(feed):
            cause = " ".join(str(error).split())
            yield f"{feed.name}: its backlog has not moved for {backlog.STUCK_SECONDS} s: {cause}"


def _check_held(feed: Feed) -> Iterator[str]:
    yield from map(str, outages.outages_of(feed))
    for held in HeldRecord.objects.filter(feed=feed.name).order_by("since").iterator(CHUNK):
        yield f"{feed.name}: {held} is held since {format_time(time_of(held.since))}: {held.error}"


def _check_head(head: Head) -> Iterator[str]:
    events = Event.objects.filter(feed=head.feed, position__isnull=False)
    last = events.aggregate(last=Max("position"))["last"] or head.pruned
    if last != head.position:
        yield f"{head.feed}: the head is at {head.position}, but the last event is at {last}."
    if events.filter(position=head.position).exclude(tag=head.tag).exists():
        yield f"{head.feed}: the head's tag is not that of its event."
    if events.filter(position__lte=head.pruned).exists():
        yield f"{head.feed}: there are events at or below the pruned position {head.pruned}."
    served = Description.objects.filter(feed=head.feed, place__isnull=False, event_copy="")
    if lost := served.exclude(Exists(events.filter(position=OuterRef("place")))).count():
        yield f"{head.feed}: the events of {lost} records in the snapshot have been deleted."


def _check_scopes(feed: str, advance: Advance) -> Generator[str, None, int]:
    """Yield the events missing from a scope's index. Returns how many entries have an event."""
    events = Event.objects.filter(feed=feed, position__isnull=False).order_by("position")
    total = 0
    for chunk in chunks(events.values_list("position", "uid", "scope_keys").iterator(CHUNK)):
        wanted = {(UUID(key), at): uid for at, uid, scopes in chunk for key in scopes.split()}
        entries = ScopeEntry.objects.filter(
            key__in={key for key, _ in wanted}, position__range=(chunk[0][0], chunk[-1][0])
        )
        missing = wanted.keys() - set(entries.values_list("key", "position"))
        for uid in sorted({wanted[entry] for entry in missing}):
            yield f"{feed}: {uid} is missing from a scope's index."
        total += len(wanted) - len(missing)
        advance(len(chunk))
    return total


def _check_records(source: Source, advance: Advance) -> Iterator[str]:
    feed = source.feed.name
    try:
        for fault, row_id, record_id, error, _ in wrong_records(source, advance):
            problem = fault.value.format(feed=feed, error=error)
            yield f"{feed}: {source.label} {record_id or row_id} {problem}"
    except Refusal as refusal:
        yield f"{feed}: {refusal}"
        return
    if source.exact and source.append_only and (lost := _count_gone(source)):
        yield f"{feed}: {lost} {source.label} records have events but are gone."


def _count_gone(source: Source) -> int:
    """Count the records that have events but are gone, for a source with no descriptions."""
    events = Event.objects.filter(feed=source.feed.name, record_type=source.label)
    with describing(source.feed):
        ids = source.records().order_by().values_list(source.key, flat=True).iterator(CHUNK)
        stored = sum(
            len(announced(source, [fit_id(str(id)) for id in some])) for some in chunks(ids)
        )
    return events.values("record_id").distinct().count() - stored


def _pending_rows(source: Source) -> set[str]:
    """The row ids of the records whose writes are still in the outbox."""
    found: set[str] = set()
    with describing(source.feed):
        for writes in outbox.of_source(source):
            found.update(touch.row_id for touch in affected_records.all_touches(source, writes))
    return found
