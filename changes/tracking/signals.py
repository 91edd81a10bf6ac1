"""Describes a save or a delete in its own transaction, so that a function that raises stops it."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connection, router, transaction
from django.db.models import Model, signals
from django.db.models.deletion import Collector
from django.dispatch import receiver
from django.utils import timezone

from changes import guard
from changes.feeds import Source, declared
from changes.tracking import announce_to, describing, hints, images, keys, outbox, sources_of
from changes.tracking.captures import captures, reads_stored
from changes.tracking.describing import Described
from changes.tracking.outbox import Operation, Write
from changes.utils.primary import reading_primary

# Keys in an instance's `_state`.
SAVING, DELETIONS = "changes_saving", "changes_deletions"

_tracked: set[type[Model]] = set()


@receiver(declared)
def track(source: Source, **kwargs: Any) -> None:
    for capture in captures(source).values():
        hints.watch(capture.table, source.feed.name)
        _wrap_save(capture.model)
    _tracked.add(model := captures(source)[""].model)
    for sender in _family(model):
        _connect(sender)
    _wrap_delete(Collector)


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


def _wrap_save(model: Any) -> None:
    save_base, save_table = model.save_base, model._save_table
    if hasattr(save_base, "is_atomic"):
        return

    # Left alone, Django commits the row before post_save, too early for that to undo it.
    @wraps(save_base)
    def atomic_save(self: Model, *args: Any, **kwargs: Any) -> None:
        using = kwargs.get("using") or router.db_for_write(type(self), instance=self)
        state, outer = vars(self._state), SAVING in vars(self._state)
        state[SAVING] = True
        try:
            with (
                transaction.atomic(savepoint=False) if using == DEFAULT_DB_ALIAS else nullcontext()
            ):
                save_base(self, *args, **kwargs)
        finally:
            state.pop(SAVING, None)
            # An earlier receiver saved the instance again, and ours is still to run for the first.
            if outer:
                state[SAVING] = True

    vars(atomic_save)["is_atomic"] = True
    # Only the row's own statement ends untracked(), not what receivers do around it.
    model.save_base, model._save_table = atomic_save, _tracked_call(save_table)


def _tracked_call(function: Any) -> Any:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with guard.tracked():
            return function(*args, **kwargs)

    return call


def _wrap_delete(collector: Any) -> None:
    """A deletion ends untracked() for all that it takes along, much of which sends no signal."""
    delete = collector.delete
    if hasattr(delete, "is_tracked"):
        return

    @wraps(delete)
    def tracked_delete(self: Collector) -> Any:
        if not guard.is_untracked():
            return delete(self)
        models = [*self.data, *(rows.model for rows in self.fast_deletes)]
        # A migration's models have no receivers, so there untracked() hides deletions too.
        is_live = any(model._meta.apps is apps for model in models)
        return (_tracked_call(delete) if is_live else delete)(self)

    vars(tracked_delete)["is_tracked"] = True
    collector.delete = tracked_delete


def _saved(instance: Model, **kwargs: Any) -> None:
    # The signal may have been sent by hand, or for a fixture whose relations are still to come.
    if kwargs.get("using") != DEFAULT_DB_ALIAS or not vars(instance._state).pop(SAVING, False):
        return
    change = "created" if kwargs.get("created") else "updated"
    with reading_primary():
        for source in sources_of(type(instance)):
            # An earlier receiver may have deleted it.
            if None not in keys.key_of(source.model, instance):
                _describe_save(source, instance, change)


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
        if described := _from_images(source, write):
            outbox.attach(write, described.dumps())
    elif source.fields is None or change == "created":
        # As when a child is saved without its parent's table.
        announce_to(source, [instance], change)


def _from_images(source: Source, write: Write) -> Described | None:
    capture = captures(source)[""]
    if write.stamp != capture.stamp:
        return None
    both = write.old_image and describing.needs_old(source)
    new, *old = images.read(capture, [write.new_image, *[write.old_image] * bool(both)])
    return describing.describe_write(
        source,
        lambda: images.record(capture, old[0]),
        lambda: images.record(capture, new),
        outbox.CHANGES[write.operation],
        timezone.now(),
    )


def _deleting(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    if kwargs.get("using") != DEFAULT_DB_ALIAS or not connection.in_atomic_block:
        return
    vars(instance._state)[DELETIONS] = deletions = []
    with reading_primary():
        for source in sources_of(sender):
            if captures(source)[""].model is not sender._meta.concrete_model:
                continue
            # Described now, while its relations exist, and as stored: the instance may be stale.
            rows = source.records().select_for_update(of=["self"], no_key=True)
            for record in keys.having(rows, [keys.key_of(sender, instance)]):
                row_key = keys.row_key(sender, keys.key_of(sender, record))
                _describe_earlier(source, row_key)
                deletions.append((source, row_key, describing.describe(source, record, "deleted")))


def _describe_earlier(source: Source, row_key: str) -> None:
    """Bulk writes to a record that is about to lose its relations."""
    for write in () if reads_stored(source) else outbox.own(source, [row_key]):
        describe = partial(_from_images, source, write)
        if write.new_image and (described := describing.attempt(describe, None)):
            outbox.attach(write, described.dumps())


def _deleted(instance: Model, **kwargs: Any) -> None:
    for source, row_key, described in vars(instance._state).pop(DELETIONS, ()):
        writes = outbox.own(source, [row_key])
        if write := next((w for w in writes if w.operation == Operation.DELETE), None):
            outbox.attach(write, described.dumps())
            continue
        # Either no trigger fired, or the signals were sent by hand and the row is still there.
        stored = keys.having(source.records(), [keys.key_of(source.model, instance)])
        if not reads_stored(source) and not stored.exists():
            outbox.add(source, [(Operation.DELETE, row_key, described.dumps())])
