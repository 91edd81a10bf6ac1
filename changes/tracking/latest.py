"""Each record's latest description, and the events that a new one leads to."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from django.db import connection

from changes.feeds import Change, Source
from changes.models import Audience, Description
from changes.tracking.describing import FAILED, Described, Draft, deletion_draft, draft
from changes.utils import sql
from changes.utils.among import AMONG, as_json
from changes.utils.statements import Statements

# In bytes. A longer key would not fit in PostgreSQL's index, so its record keeps no description,
# and its former scopes are worked out from the old image.
LONGEST_KEY = 2000


class Latest(NamedTuple):
    """The columns of a `Description`."""

    record_id: str
    scope_keys: str
    digest: str
    deletion: str
    place: int | None = None
    audience: str = ""
    payload: str = ""


class Undeletable(Exception):
    """Readers need a record's deletion, which the describe function did not give."""


def load(source: Source, row_ids: Collection[str]) -> dict[str, Latest]:
    if source.append_only or not row_ids:
        return {}
    rows = sql.run(
        f"SELECT row_id, {', '.join(Latest._fields)} FROM changes_description {_these()}",
        [source.feed.name, source.name, as_json(row_ids)],
    )
    return {row_id: Latest(*rest) for row_id, *rest in rows}


def save(source: Source, changed: dict[str, Latest | None], statements: Statements) -> None:
    names = (source.feed.name, source.name)
    if gone := [row_id for row_id, latest in changed.items() if not latest]:
        statements.add(f"DELETE FROM changes_description {_these()}", *names, as_json(gone))
    assignments = ", ".join(f"{name} = excluded.{name}" for name in Latest._fields)
    statements.insert(
        Description._meta.db_table,
        ("feed", "source", "row_id", *Latest._fields),
        [(*names, row_id, *latest) for row_id, latest in changed.items() if latest],
        f"ON CONFLICT (feed, source, row_id) DO UPDATE SET {assignments}",
    )


def _these() -> str:
    return f"WHERE feed = %s AND source = %s AND row_id {AMONG[connection.vendor]}"


def deletion(source: Source, last: Latest, at: datetime) -> list[Draft]:
    """For everyone who holds the record, from what they were last told."""
    if last.deletion == FAILED and not last.payload:
        raise Undeletable('The function raised when it was asked for "deleted".')
    kept = "" if last.deletion == FAILED else last.deletion
    event = deletion_draft(source.feed, last.record_id, kept, at)
    # A copy must lose the record, whatever the function says.
    if last.payload and not (event and event.audience == last.audience):
        bare = Change(f"{source.label.partition('.')[2]}.deleted", audience=last.audience)
        event = draft(source.feed, last.record_id, bare, at)
    if event:
        scope_keys = sorted({*event.scope_keys.split(), *last.scope_keys.split()})
        return [event._replace(scope_keys=" ".join(scope_keys))]
    return []


def farewells(source: Source, last: Latest, new: Described, at: datetime) -> list[Draft]:
    """The deletions that go before a write's own event, with nothing of the new state in them."""
    if last.record_id != new.record_id:
        return deletion(source, last, at)
    if new.scope_keys is None or new.scope_keys == last.scope_keys:
        return []
    if not (left := set(last.scope_keys.split()).difference(new.scope_keys.split())):
        return []
    only = {"scope_keys": " ".join(sorted(left)), "scoped_only": True}
    return [event._replace(**only) for event in deletion(source, last, at)]  # type: ignore[arg-type]


def next_description(last: Latest | None, new: Described) -> Latest | None:
    if new.change == "deleted":
        return None
    if new.event and new.event.audience != Audience.PRIVATE:
        return Latest(new.record_id, new.event.scope_keys, new.digest, new.deletion)
    # Readers were not told. Scopes that still hold the old state may get only its deletion.
    held = last.scope_keys.split() if last and last.record_id == new.record_id else []
    if new.scope_keys is not None:
        held = [key for key in held if key in new.scope_keys]
    deletion = last.deletion if last and held else new.deletion
    return Latest(new.record_id, " ".join(held), new.digest, deletion)
