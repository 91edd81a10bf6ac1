"""Makes up for whatever was stored while a source's triggers were absent or not right."""

from collections import deque

from django.db import connection, transaction

from changes.capture import triggers
from changes.capture.tables import captures, form_of
from changes.feeds import Feed, Source, registry
from changes.install.installing import put_back_triggers
from changes.log import numbering
from changes.log.baseline import baseline
from changes.log.repairing import repair
from changes.models import Description, Head, OutboxRow, Rewrite, Snapshot, SnapshotEntry
from changes.recovery import epochs, restoring


def reconcile() -> None:
    """Bring every feed in line with its declaration and its tables, at the end of `migrate`.

    Each part is recorded once it is whole, so an interrupted run is taken up by the next.
    """
    for feed in registry.values():
        known = Head.objects.get(feed=feed.name).sources
        forms = {source.name: form_of(source) for source in feed.sources if _exists(source)}
        _switch_snapshot(feed)
        _drop_untracked(feed, known or {})
        if known is None:
            _take_over(feed)
        for source in feed.sources:
            if known is None or source.name not in forms:
                continue
            if source.name not in known:
                deque(baseline(source), 0)
            elif known[source.name] != forms[source.name]:
                Rewrite.note(source.label)
        # A source that is no longer tracked keeps its name, and is compared if it comes back.
        if (sources := dict.fromkeys(known or (), "") | forms) != known:
            Head.objects.filter(feed=feed.name).update(sources=sources)
        numbering.number_all(feed)
        _fill_snapshot(feed, is_new=known == {})
    _repair_rewritten()


def heal() -> None:
    """Put back lost triggers, and repair the sources that may have missed writes."""
    # A dump brings its own triggers, last of all.
    if not restoring.is_under_way() and put_back_triggers():
        _repair_rewritten()


def _repair_rewritten() -> None:
    for label, token in Rewrite.objects.values_list("label", "token"):
        for feed in registry.values():
            for source in feed.sources:
                if source.label == label and _exists(source):
                    _repair(source)
        Rewrite.objects.filter(label=label, token=token).delete()


def _repair(source: Source) -> None:
    # With neither descriptions nor all events, there is nothing to compare the records with.
    if source.append_only and Head.objects.get(feed=source.feed.name).pruned:
        _resync(source.feed, f"{source.label} may have been written without events.")
    else:
        repair(source)


def _switch_snapshot(feed: Feed) -> None:
    head = Head.objects.filter(feed=feed.name)
    if feed.snapshot == (head.get().snapshot != Snapshot.OFF):
        return
    with transaction.atomic():
        head.update(snapshot=Snapshot.FILLING if feed.snapshot else Snapshot.OFF)
        SnapshotEntry.objects.filter(feed=feed.name).delete()
        shown = Description.objects.filter(feed=feed.name, place__isnull=False)
        shown.update(place=None, audience="", payload="")


def _fill_snapshot(feed: Feed, *, is_new: bool) -> None:
    filling = Head.objects.filter(feed=feed.name, snapshot=Snapshot.FILLING)
    if filling.exists():
        # A new feed's baseline has done it.
        for source in () if is_new else filter(_exists, feed.sources):
            deque(baseline(source, silently=True), 0)
            repair(source)
        filling.update(snapshot=Snapshot.WHOLE)


def _take_over(feed: Feed) -> None:
    """For a feed of format 1, which has events but no descriptions."""
    labels = Rewrite.objects.filter(label__in=[source.label for source in feed.sources])
    if rewritten := ", ".join(labels.order_by("label").values_list("label", flat=True)):
        _resync(feed, f"A migration changed {rewritten} without events.")
    for source in filter(_exists, feed.sources):
        deque(baseline(source, silently=True), 0)


@transaction.atomic
def _drop_untracked(feed: Feed, known: dict[str, str]) -> None:
    tracked = {source.name for source in feed.sources}
    dropped = sorted(name for name, form in known.items() if form and name not in tracked)
    pending = OutboxRow.objects.filter(feed=feed.name).exclude(source__in=tracked)
    if dropped and tracked - known.keys():
        # It may have been renamed, and nothing ties its old records to the new ones.
        _resync(feed, f"Another model is tracked in place of {', '.join(dropped)}.")
        _forget(feed, dropped)
    elif dropped and feed.snapshot:
        _resync(feed, f"{', '.join(dropped)} is no longer tracked, and copies must lose it.")
        _forget(feed, dropped)
    elif lost := pending.first():
        _resync(
            feed, f"{lost.source} is no longer tracked, and had writes that were not yet events."
        )
    pending.delete()


def _forget(feed: Feed, sources: list[str]) -> None:
    descriptions = Description.objects.filter(feed=feed.name, source__in=sources)
    SnapshotEntry.objects.filter(feed=feed.name, place__in=descriptions.values("place")).delete()
    descriptions.delete()


def _resync(feed: Feed, reason: str) -> None:
    epochs.rotate(by="migrate", reason=reason, feed=feed.name)


def _exists(source: Source) -> bool:
    """As a table or a view. An unmanaged model may be neither, as in a test database."""
    own = captures(source)[""]
    return triggers.has_table(own) or own.table in connection.introspection.table_names(
        include_views=True
    )
