"""Asks about a published record. One answer gives its event, its state and its deletion."""

from datetime import datetime

from django.db.models import Model

from changes.feeds import Change, Source
from changes.pipeline import answers
from changes.pipeline.answers import Answers
from changes.pipeline.events import new_event
from changes.pipeline.latest import Latest
from changes.pipeline.observation import describe
from changes.pipeline.tombstones import Tombstone
from changes.utils.json import differing_keys


def ask(source: Source, record: Model, last: Latest | None, at: datetime) -> Answers:
    """The change follows from whether readers hold the record, whatever the write was."""
    assert source.publication
    feed, types = source.feed, source.publication.types
    record_id = answers.record_id_of(source, record)
    held = last if last and _is_held(source, last, record_id) else None
    if not (state := describe(source, record, "created")):
        if deletion := held and held.tombstone.event(source, record_id, at):
            return Answers("deleted", record_id, deletion, deletion.scope_keys)
        return Answers("deleted", record_id, None)
    scope_keys = feed.scope_keys(state)
    tombstone = Tombstone.of(Change(types["deleted"], state.data, {}, state.scopes), scope_keys)
    digest = answers.digest(feed, state, scope_keys)
    if not held:
        event = new_event(feed, record_id, state, at, scope_keys)
        return Answers("created", record_id, event, scope_keys, digest, tombstone)
    update = Change(types["updated"], state.data, {}, state.scopes)
    changed = differing_keys(held.tombstone.data(), tombstone.data())
    event = new_event(feed, record_id, update, at, scope_keys, changed)
    return Answers("updated", record_id, event, scope_keys, digest, tombstone)


def _is_held(source: Source, last: Latest, record_id: str) -> bool:
    if last.record_id != record_id or last.is_forgotten:
        return False
    return last.is_in_snapshot if source.feed.snapshot else bool(last.tombstone.json)
