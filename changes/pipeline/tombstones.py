"""A tombstone is a record's deletion, described while its relations exist and kept until needed."""

from datetime import datetime
from typing import Any, NamedTuple

from changes.client import exact_json
from changes.feeds import Change, Source
from changes.models import TombstoneState
from changes.pipeline.events import NewEvent, erased_payload, new_event
from changes.utils.json import to_exact_json

KNOWN = TombstoneState.KNOWN.value


class Tombstone(NamedTuple):
    state: int
    # The deletion's type, data, subject, audience and scope keys. Empty if there is to be none.
    json: str = ""

    @classmethod
    def of(cls, change: Change, scope_keys: str) -> "Tombstone":
        parts = (change.type, change.data, change.subject, change.audience, scope_keys)
        return cls(KNOWN, to_exact_json(parts).decode())

    def data(self) -> dict[str, Any]:
        return exact_json.loads(self.json)[1] if self.json else {}

    def erased(self) -> "Tombstone":
        """Without its data and subject."""
        if not self.json:
            return Tombstone(TombstoneState.ERASED)
        type, _, _, *rest = exact_json.loads(self.json)
        return Tombstone(TombstoneState.ERASED, to_exact_json([type, {}, {}, *rest]).decode())

    def event(self, source: Source, record_id: str, at: datetime) -> NewEvent | None:
        if not self.json:
            return None
        type, data, subject, audience, scope_keys = exact_json.loads(self.json)
        change = Change(type, data, subject, audience=audience)
        event = new_event(source.feed, record_id, change, at, scope_keys)
        if self.state != TombstoneState.ERASED:
            return event
        erased = erased_payload(source.feed, source.name, record_id, event.uid, at, type)
        return event.with_payload(erased)


# The function gave None, and it raised.
NO_TOMBSTONE, FAILED_TOMBSTONE = Tombstone(KNOWN), Tombstone(TombstoneState.FAILED)
