"""Turns saves and deletes of tracked models into appended events."""

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connection, transaction
from django.db.models import Model, signals
from django.dispatch import receiver

from changes import guard
from changes.errors import UntrackedWrite
from changes.feeds import Source, declared
from changes.models import Epoch, Event, Head
from changes.tracking import appending

_sources: dict[type[Model], list[Source]] = {}


@receiver(declared)
def track(source: Source, **kwargs: Any) -> None:
    model = source.model
    if model._meta.abstract or model._meta.parents:
        raise ImproperlyConfigured(
            f"{model.__name__} has no table that is all its own. Track the model that does."
        )
    if model not in _sources:
        _sources[model] = []
        guard.protect(model)
        _wrap_save(model)
        for sender in _family(model):
            _connect(sender)
    _sources[model].append(source)


def announce(records: Sequence[Model], change: str) -> None:
    """Append events for records of one model that this transaction wrote inside `untracked()`."""
    if records:
        for source in _sources_of(type(records[0])):
            appending.append(
                source, [(source.record_id(r), source.describe(r, change)) for r in records]
            )


def _family(model: type[Model]) -> Iterator[type[Model]]:
    yield model
    for child in model.__subclasses__():
        yield from _family(child)


def _sources_of(sender: type[Model]) -> list[Source]:
    return [source for model in sender.__mro__ for source in _sources.get(model, ())]


@receiver(signals.class_prepared)
def _connect(sender: type[Model], **kwargs: Any) -> None:
    # Proxies and children send signals under their own name.
    if any(model in _sources for model in sender.__mro__):
        signals.post_save.connect(_saved, sender)
    # Deleting a child signals its parent too, which is the one that counts.
    if sender._meta.concrete_model in _sources:
        signals.pre_delete.connect(_deleting, sender)
        signals.post_delete.connect(_deleted, sender)


def _wrap_save(model: Any) -> None:
    save_base, save_table = model.save_base, model._save_table

    # Left alone, Django commits the row before post_save, and a crash would lose the event.
    @wraps(save_base)
    def atomic_save(*args: Any, **kwargs: Any) -> None:
        with transaction.atomic(savepoint=False):
            save_base(*args, **kwargs)

    # Only the row's own statement passes the guard, not what receivers do around it.
    @wraps(save_table)
    def permitted_save(*args: Any, **kwargs: Any) -> Any:
        if not connection.in_atomic_block:
            raise UntrackedWrite(f"Save this {model.__name__} inside transaction.atomic().")
        with guard.permit_save():
            return save_table(*args, **kwargs)

    model.save_base, model._save_table = atomic_save, permitted_save


def _saved(instance: Model, created: bool, update_fields: object, **kwargs: Any) -> None:
    # Fields that were not saved may be stale, and F() has no value here.
    computed = any(hasattr(value, "resolve_expression") for value in vars(instance).values())
    record = _stored(instance) if update_fields or computed else instance
    announce([record or instance], "created" if created else "updated")


def _deleting(sender: type[Model], instance: Model, using: str, **kwargs: Any) -> None:
    if using != DEFAULT_DB_ALIAS:
        return
    # Described now, while its relations exist, and as stored, since the instance may be stale.
    record = _stored(instance)
    sources = _sources_of(sender)
    vars(instance)["_deletion"] = [(s, s.describe(record, "deleted")) for s in sources if record]
    guard.permit_delete(sender)


def _stored(instance: Model) -> Model | None:
    rows = type(instance)._base_manager.select_for_update(no_key=True)
    return rows.filter(pk=instance.pk).first()


def _deleted(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    guard.end_delete(sender)
    for source, change in vars(instance).pop("_deletion", ()):
        appending.append(source, [(source.record_id(instance), change)])


@receiver(signals.pre_save, sender=Event)
@receiver(signals.pre_save, sender=Epoch)
@receiver(signals.pre_save, sender=Head)
def _refuse_fixture(raw: bool, **kwargs: Any) -> None:
    if raw:
        raise UntrackedWrite(
            "A fixture would overwrite the feeds' history. Dump it with --exclude changes."
        )
