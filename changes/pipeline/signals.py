"""For `in_transaction` sources: describes a save or a delete in the writer's own transaction."""

from functools import partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import Model, signals
from django.dispatch import receiver

from changes.capture import images, keys, noticed, outbox
from changes.capture.outbox import Operation, Request, Write
from changes.capture.tables import captures, sources_of
from changes.feeds import Source, concrete, declared, family
from changes.pipeline import announcements, answers, deploys, observation, questions, saves
from changes.pipeline.environment import describing
from changes.utils.attempts import attempt
from changes.utils.rows import fetch_related

# A key in an instance's `_state`, from pre_delete to post_delete.
DELETIONS = "changes_deletions"

_tracked: set[type[Model]] = set()


@receiver(declared)
def track(source: Source, **kwargs: Any) -> None:
    # `captures` also refuses a wrong declaration, so call it for every source.
    model = captures(source)[""].model
    if source.in_transaction:
        _tracked.add(model)
        for sender in family(model):
            _connect(sender)
        saves.hold_saves_open(model)


@receiver(signals.class_prepared)
def _connect(sender: type[Model], **kwargs: Any) -> None:
    # Proxies and children send signals under their own name.
    if _tracked.intersection(sender.__mro__):
        signals.post_save.connect(_saved, sender)
    # Deleting a child also sends each parent's signals, so children need no receivers.
    if sender._meta.concrete_model in _tracked:
        signals.pre_delete.connect(_deleting, sender)
        signals.post_delete.connect(_deleted, sender)


def _saved(instance: Model, **kwargs: Any) -> None:
    # Ignore a signal sent by hand, or for a fixture, whose relations may not be loaded yet.
    if kwargs.get("using") != DEFAULT_DB_ALIAS or not saves.is_being_saved(instance):
        return
    change = "created" if kwargs.get("created") else "updated"
    with saves.finishing_save():
        for source in _sources(type(instance)):
            # An earlier receiver may have deleted the instance.
            if None not in keys.key_of(source.model, instance):
                with describing(source.feed):
                    _describe_save(source, instance, change)


def _describe_save(source: Source, instance: Model, change: str) -> None:
    key = keys.key_of(source.model, instance)
    if not captures(source)[""].is_standalone:
        # Numbering describes the record. Call the function now only to fail a bad save, and not if
        # related rows, which may still be unsaved, could make the record invalid.
        for record in () if source.related else keys.having(source.records(), [key]):
            observation.describe(source, record, change, record if change == "updated" else None)
        if source.own_fields is None and change == "updated":
            announcements.record(source, [instance], change)
        return
    writes = outbox.own(source, [keys.row_key(source.model, key)], most=2)
    if write := next((write for write in writes if write.new_image), None):
        _describe_write(source, write)
    elif source.own_fields is None or change == "created":
        # No trigger copied the row, as when a child is saved without its parent's table.
        announcements.record(source, [instance], change)


def _describe_write(source: Source, write: Write, *, is_latest: bool = True) -> None:
    if write.schema_hash != captures(source)[""].schema_hash:
        # Another process may have made the trigger copy a column that it saw the function read.
        noticed.load()
    if write.schema_hash != (capture := captures(source)[""]).schema_hash:
        return
    wanted = [write.new_image, *[write.old_image] * bool(write.old_image and capture.needs_old)]
    rows = (images.read_or_fail if is_latest else images.read)(capture, wanted)
    new, *old = records = [images.record(capture, values) for values in rows]
    fetch_related([new], source.select_related)
    before = old[0] if old else None
    change = questions.change_of(source, write.operation, before, new)
    # The old row was not copied if the function takes no `previous`.
    previous = (new if before is None else before) if change == "updated" else None
    with observation.Call(source, new, is_traced=False):
        described = _describe(source, new, change, previous, write.time)
    if is_latest or not any(images.was_completed(capture, record) for record in records):
        # Another transaction may change the other rows before this one commits. Comparing the
        # record afterwards corrects that, and lets the engine observe the function.
        unsure = source.feed.snapshot and observation.reads_other_rows(source)
        outbox.attach(write, described, unsure=unsure)


def _describe(source: Source, record: Model, *question: Any) -> str:
    given = answers.ask(source, record, *question)
    return answers.dumps(
        given, keys.row_id_of(source.model, record), deploys.code_of(source.feed).whole
    )


def _sources(sender: type[Model]) -> list[Source]:
    return [source for source in sources_of(sender) if source.in_transaction]


def _own_sources(sender: type[Model]) -> list[Source]:
    return [s for s in _sources(sender) if concrete(s.model) is concrete(sender)]


def _deleting(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    if kwargs.get("using") != DEFAULT_DB_ALIAS or not connection.in_atomic_block:
        return
    vars(instance._state)[DELETIONS] = deletions = {}
    for source in _own_sources(sender):
        with describing(source.feed):
            # Describe now, while relations exist. Use the stored row: `instance` may be stale.
            for row_key, record in announcements.locked(source, [instance]).items():
                # Also describe this transaction's bulk writes to the row now.
                is_standalone = captures(source)[""].is_standalone
                for write in outbox.own(source, [row_key]) if is_standalone else ():
                    if write.new_image:
                        attempt(partial(_describe_write, source, write, is_latest=False), None)
                described = _describe(source, record, "deleted")
                deletions[source.feed.name, source.name] = (row_key, described)


def _deleted(sender: type[Model], instance: Model, **kwargs: Any) -> None:
    deletions = vars(instance._state).pop(DELETIONS, {})
    for source in _own_sources(sender):
        if found := deletions.get((source.feed.name, source.name)):
            with describing(source.feed):
                _attach_deletion(source, instance, *found)


def _attach_deletion(source: Source, instance: Model, row_key: str, described: str) -> None:
    writes = outbox.own(source, [row_key])
    stored = keys.having(source.records(), [keys.key_of(source.model, instance)])
    if write := next((write for write in writes if write.operation == Operation.DELETE), None):
        outbox.attach(write, described)
    # Request a deletion that no trigger recorded. If the row exists, the signal was sent by hand.
    elif captures(source)[""].is_standalone and not stored.exists():
        outbox.request(source, [Request(Operation.DELETE, row_key, described)])
