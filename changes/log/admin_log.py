"""Erases a record's name from the log behind "Recent actions" and "History" in Django's admin."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.db.models import Model, Q, QuerySet

from changes.capture import keys
from changes.feeds import concrete
from changes.log.record_lookup import Found
from changes.utils.among import among
from changes.utils.times import model_time_of

ERASED = "(erased)"


def erased_entries(
    label: str, record_id: str, found: Collection[Found], until: int | None = None
) -> list[Any]:
    """The log entries that erasure changes, as they would be after it. Nothing is saved.

    Entries made after the time `until` are left out.
    """
    try:
        model, log = apps.get_model(label), apps.get_model("admin.LogEntry")._base_manager.all()
    except LookupError:
        # The project has no admin, or the model is gone.
        return []
    if until is not None:
        log = log.filter(action_time__lte=model_time_of(until))
    of_model = log.filter(_about([model]))
    # Nothing ties `track(key=)` to the primary key of a deleted row, so it may be any such row.
    ids = _object_ids(record_id, found) or _deleted(model, of_model)
    own = list(of_model.filter(among("object_id", ids)))
    # Where the record is an inline, its name is in the messages of its parent's entries.
    names = {entry.object_repr for entry in own} - {ERASED}
    parents = [it.related_model for it in model._meta.concrete_fields if it.related_model]
    mentions = Q(*[Q(change_message__contains=json.dumps(it)) for it in names], _connector=Q.OR)
    others = log.filter(_about(parents), mentions) if names and parents else ()
    changed = {entry.pk: entry for entry in others if _erase(entry, names)}
    return list((changed | {entry.pk: entry for entry in own if _erase(entry)}).values())


def erase(label: str, record_id: str, found: Collection[Found], until: int | None = None) -> None:
    for entry in erased_entries(label, record_id, found, until):
        entry.save(update_fields=["object_repr", "change_message"])


def _about(models: Collection[Any]) -> Q:
    """Match entries for these models. The admin logs a proxy or a child under its own name."""
    roots = {*map(_root, models)}
    kinds = [it._meta for it in apps.get_models() if _root(it) in roots]
    each = [
        Q(content_type__app_label=it.app_label, content_type__model=it.model_name) for it in kinds
    ]
    return Q(*each, _connector=Q.OR) if each else Q(pk__in=())


def _root(model: Any) -> type[Model]:
    """The model whose primary key this one inherits."""
    link = model._meta.pk.remote_field
    return _root(link.model) if link and link.parent_link else concrete(model)


def _object_ids(record_id: str, found: Collection[Found]) -> set[str]:
    """The record's primary key, as the log spells it."""
    ids = {record_id} if not found or any(it.source.key == "pk" for it in found) else set()
    for part in found:
        row_ids = part.descriptions.keys() | part.states.keys()
        ids |= {str(key[0]) for key in keys.parse_all(part.source.model, row_ids) if not key[1:]}
    return ids


def _deleted(model: type[Model], entries: QuerySet[Any]) -> Iterator[str]:
    logged = set(entries.exclude(object_repr=ERASED).values_list("object_id", flat=True))
    parsed = {id: key[0] for id in logged if id and (key := keys.parse(model, id))}
    stored = model._base_manager.only("pk").in_bulk(parsed.values()) if parsed else {}
    return (id for id, key in parsed.items() if key not in stored)


def _erase(entry: Any, names: Collection[str] | None = None) -> bool:
    """Erase `names` from the entry's message, or by default all text. False if none was there."""
    before = entry.object_repr, entry.change_message
    if (message := _structured(entry.change_message)) is not None:
        for details in (it for part in message for it in part.values() if "object" in it):
            if names is None or str(details["object"]) in names:
                details["object"] = ERASED
        entry.change_message = json.dumps(message)
    elif names is None:
        entry.change_message = ""
    if names is None:
        entry.object_repr = ERASED
    return (entry.object_repr, entry.change_message) != before


def _structured(text: str) -> list[dict[str, dict[str, Any]]] | None:
    """Parse a message that Django made. It has names of fields and inlines, and no values."""
    with suppress(ValueError, TypeError, AttributeError):
        message: list[dict[str, dict[str, Any]]] = json.loads(text)
        details = [it for part in message for it in part.values()]
        if all(it.keys() <= {"name", "object", "fields"} for it in details):
            return message
    return None
