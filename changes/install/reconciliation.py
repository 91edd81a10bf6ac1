"""Catches up on writes that were made while a source's triggers were missing or wrong."""

from collections import deque

from django.db import transaction

from changes.capture.tables import form_of
from changes.feeds import Feed, registry
from changes.log import heads, numbering, retries
from changes.log.baseline import baseline
from changes.log.repairs import repair
from changes.log.rewrites import has_table, repair_noted
from changes.log.status import repairs_of
from changes.models import (
    Description,
    Head,
    HeldRecord,
    OutboxRow,
    Rewrite,
    Snapshot,
    SnapshotEntry,
)
from changes.pipeline import holds
from changes.recovery import epochs


def reconcile() -> None:
    """Bring every feed in line with its declaration and its tables, at the end of `migrate`.

    Each part is recorded once it is complete, so the next run resumes an interrupted one.
    """
    heads_by_feed = Head.objects.in_bulk()
    held = set(HeldRecord.objects.values_list("feed", flat=True).distinct())
    for feed in registry.values():
        known = (head := heads_by_feed[feed.name]).sources
        forms = {source.name: form_of(source) for source in feed.sources if has_table(source)}
        if not _follows_declaration(head, feed):
            _follow_declaration(feed, known or {})
        if known is None:
            _take_over(feed)
        for source in feed.sources:
            if known is None or source.name not in forms:
                continue
            if source.name not in known:
                deque(baseline(source), 0)
            # A form of format 3 lacks the last part, which is for the primary keys.
            elif known[source.name] not in (form := forms[source.name], form.rpartition(":")[0]):
                Rewrite.note(source.label, feed.name)
        # A source that is no longer tracked keeps its name, and is compared if it comes back.
        if (sources := dict.fromkeys(known or (), "") | forms) != known:
            Head.objects.filter(feed=feed.name).update(sources=sources)
        numbering.number_all(feed)
        if feed.name in held:
            retries.make_due(HeldRecord.objects.filter(feed=feed.name))
            retries.try_quick_ones(feed)
        if feed.snapshot and head.snapshot != Snapshot.WHOLE:
            _fill_snapshot(feed, is_new=known == {})
    repair_noted(in_migrate=True)


def _follows_declaration(head: Head, feed: Feed) -> bool:
    tracked = {source.name for source in feed.sources}
    return (
        feed.snapshot == (head.snapshot != Snapshot.OFF)
        and tracked.issuperset(name for name, form in (head.sources or {}).items() if form)
        and not OutboxRow.objects.filter(feed=feed.name).exclude(source__in=tracked).exists()
    )


@transaction.atomic
def _follow_declaration(feed: Feed, known: dict[str, str]) -> None:
    epochs.lock_heads(feed.name)
    _switch_snapshot(feed)
    _drop_untracked(feed, known)
    heads.revise(feed.name)


def _switch_snapshot(feed: Feed) -> None:
    head = Head.objects.filter(feed=feed.name)
    if feed.snapshot == (head.get().snapshot != Snapshot.OFF):
        return
    head.update(snapshot=Snapshot.FILLING if feed.snapshot else Snapshot.OFF)
    SnapshotEntry.objects.filter(feed=feed.name).delete()
    shown = Description.objects.filter(feed=feed.name, place__isnull=False)
    shown.update(place=None, audience="", event_copy="")
    # Readers must be told of held records again, since a snapshot changes how they are told.
    HeldRecord.objects.filter(feed=feed.name).update(given_up_through=None)


def _fill_snapshot(feed: Feed, *, is_new: bool) -> None:
    # A new feed's baseline has filled the snapshot already.
    for source in () if is_new else filter(has_table, feed.sources):
        deque(baseline(source, silently=True), 0)
        repair(source)
    Head.objects.filter(feed=feed.name, snapshot=Snapshot.FILLING).update(snapshot=Snapshot.WHOLE)


def _take_over(feed: Feed) -> None:
    """Store descriptions for a feed of format 1, which has only events."""
    if rewritten := ", ".join(dict.fromkeys(note.model_label for note in repairs_of(feed))):
        _resync(feed, f"A migration changed {rewritten} without events.")
    for source in filter(has_table, feed.sources):
        deque(baseline(source, silently=True), 0)


def _drop_untracked(feed: Feed, known: dict[str, str]) -> None:
    tracked = {source.name for source in feed.sources}
    dropped = sorted(name for name, form in known.items() if form and name not in tracked)
    pending = OutboxRow.objects.filter(feed=feed.name).exclude(source__in=tracked)
    if dropped and tracked - known.keys():
        # The model may have been renamed, and nothing ties its old records to the new ones.
        _resync(feed, f"Another model is tracked in place of {', '.join(dropped)}.")
        _drop_descriptions(feed, dropped)
    elif dropped and feed.snapshot:
        _resync(feed, f"{', '.join(dropped)} is no longer tracked, and copies must lose it.")
        _drop_descriptions(feed, dropped)
    elif lost := pending.first():
        _resync(
            feed, f"{lost.source} is no longer tracked, and had writes that were not yet events."
        )
    pending.delete()
    if HeldRecord.objects.filter(feed=feed.name).exclude(source__in=tracked).delete()[0]:
        holds.schedule(feed.name)


def _drop_descriptions(feed: Feed, sources: list[str]) -> None:
    descriptions = Description.objects.filter(feed=feed.name, source__in=sources)
    SnapshotEntry.objects.filter(feed=feed.name, place__in=descriptions.values("place")).delete()
    descriptions.delete()


def _resync(feed: Feed, reason: str) -> None:
    epochs.rotate(by="migrate", reason=reason, feed=feed.name)
