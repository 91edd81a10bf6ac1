"""Describes a save or a delete in its own transaction, so that a function that raises stops it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import Model, signals
from django.dispatch import receiver
from django.utils import timezone

from changes.feeds import Source, concrete, declared
from changes.tracking import announce_to, describing, hints, images, keys, outbox, patches
from changes.tracking.captures import captures, reads_stored, sources_of
from changes.tracking.describing import attempt, needs_old
from changes.tracking.outbox import Operation, Write
from changes.tracking.stored import locked
from changes.utils.primary import reading_primary
from changes.utils.rows import fetch_related

# A key in an instance's `_state`, from pre_delete to post_delete.
DELETIONS = "changes_deletions"

_tracked: set[type[Model]] = set()


@receiver(declared)
def track(source: Source, **kwargs: Any) -> None:
    for capture in captures(source).values():
        hints.watch(capture.table, source.feed.name)
        patches.track_saves(capture.model)
        # On SQLite, the statement of a lone save gives no hint.
        if connection.vendor == "sqlite" and (capture.link or source.related):
            signals.post_save.connect(_hint, capture.model)
    _tracked.add(model := captures(source)[""].model)
    for sender in _family(model):
        _connect(sender)
    patches.hold_saves_open(model)
    patches.track_deletions()


def _family(model: type[Model]) -> Iterator[type[Model]]:
    yield model
    for child in model.__subclasses__():
        yield from _family(child)


@receiver(signals.class_prepared)
def _connect(sender: type[Model], **kwargs: Any) -> None:
    # Proxies and children send signals under their own name.
    if _tracked.intersection(sender.__mro__):
        signals.post_save.connect(_saved, sender)
    # Deleting a child signals each parent too.
    if sender._meta.concrete_model in _tracked:
        signals.pre_delete.connect(_deleting, sender)
        signals.post_delete.connect(_deleted, sender)


def _saved(instance: Model, **kwargs: Any) -> None:
    # The signal may have been sent by hand, or for a fixture whose relations are still to come.
    if kwargs.get("using") != DEFAULT_DB_ALIAS or not patches.is_being_saved(instance):
        return
    change = "created" if kwargs.get("created") else "updated"
    with patches.finishing_save(), reading_primary():
        for source in sources_of(type(instance)):
            # An earlier receiver may have deleted it.
            if None not in keys.key_of(source.model, instance):
                _describe_save(source, instance, change)


def _hint(sender: type[Model], **kwargs: Any) -> None:
    if kwargs.get("using") == DEFAULT_DB_ALIAS:
        hints.wrote_table(sender._meta.db_table)


def _describe_save(source: Source, instance: Model, change: str) -> None:
    key = keys.key_of(source.model, instance)
    if reads_stored(source):
        # Numbering describes it. With related rows still to be saved, it might not be valid yet.
        for record in () if source.related else keys.having(source.records(), [key]):
            source.describe(record, change, record if change == "updated" else None)
        if source.fields is None and change == "updated":
            announce_to(source, [instance], change)
        return
    writes = outbox.own(source, [keys.row_key(source.model, key)], most=2)
    if write := next((write for write in writes if write.new_image), None):
        _describe_write(source, write)
    elif source.fields is None or change == "created":
        # As when a child is saved without its parent's table.
        announce_to(source, [instance], change)


def _describe_write(source: Source, write: Write, *, is_latest: bool = True) -> None:
    capture = captures(source)[""]
    if write.stamp != capture.stamp:
        return
    wanted = [write.new_image, *[write.old_image] * bool(write.old_image and needs_old(source))]
    rows = (images.read_or_fail if is_latest else images.read)(capture, wanted)
    new, *old = records = [images.record(capture, values) for values in rows]
    fetch_related([new], source.select_related)
    change, now = outbox.CHANGES[write.operation], timezone.now()
    described = describing.describe_write(source, old[0] if old else None, new, change, now)
    if is_latest or not any(images.was_completed(capture, record) for record in records):
        outbox.attach(write, described.dumps())


def _own_sources(sender: type[Model]) -> list[Source]:
    return [s for s in sources_of(sender) if concrete(s.model) is concrete(sender)]


def _deleting(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    if kwargs.get("using") != DEFAULT_DB_ALIAS or not connection.in_atomic_block:
        return
    vars(instance._state)[DELETIONS] = deletions = {}
    with reading_primary():
        for source in _own_sources(sender):
            # Described now, while its relations exist, and as stored: the instance may be stale.
            for row_key, record in locked(source, [instance]).items():
                # Describe this transaction's bulk writes to it now too.
                for write in () if reads_stored(source) else outbox.own(source, [row_key]):
                    if write.new_image:
                        attempt(partial(_describe_write, source, write, is_latest=False), None)
                described = describing.describe(source, record, "deleted")
                deletions[source.feed.name, source.name] = (row_key, described.dumps())


def _deleted(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    deletions = vars(instance._state).pop(DELETIONS, {})
    for source in _own_sources(sender):
        if found := deletions.get((source.feed.name, source.name)):
            _attach_deletion(source, instance, *found)


def _attach_deletion(source: Source, instance: Model, row_key: str, described: str) -> None:
    writes = outbox.own(source, [row_key])
    stored = keys.having(source.records(), [keys.key_of(source.model, instance)])
    if write := next((write for write in writes if write.operation == Operation.DELETE), None):
        outbox.attach(write, described)
    # Either no trigger fired, or the signals were sent by hand and the row is still there.
    elif not reads_stored(source) and not stored.exists():
        outbox.add(source, [(Operation.DELETE, row_key, described)])
