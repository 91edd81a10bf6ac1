"""What an action did or would do. Both come from the history that the action itself writes."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from django.db import transaction

from changes.admin.markup import Link, Table
from changes.admin.verb_declaration import Done
from changes.errors import Refusal
from changes.utils.text import many
from feedsite.directory.actions import history
from feedsite.directory.actions.ownership import owner_of
from feedsite.directory.actions.records import BY_PREFIX, find_all, locked
from feedsite.directory.admin.mentions import Mentioning
from feedsite.directory.models import Binding, HistoryEntry, Record

HEADINGS = ("Kind", "Name", "Will be", "Organization")


def rehearse(
    record: Record, action: Callable[[], object], promise: str = ""
) -> Iterator[str | Table]:
    """Runs it and rolls it back, so that a preview cannot differ from the real thing."""
    try:
        with locked(), history.collecting() as entries:
            before = _owner(record)
            action()
            after = _owner(record)
            transaction.set_rollback(True)
    except Refusal as refusal:
        yield Mentioning(f"As things stand, this will be refused: {refusal}")
        return
    yield promise
    if before != after:
        yield Mentioning(f"The name's owner will change from {before} to {after}.")
    # A new delegation cannot be shown, since it was rolled back.
    if others := [it for it in entries if it.record != record.pk and it.change != "granted"]:
        yield Table("It will also change", HEADINGS, _rows(others), _summary(others))
    else:
        yield "No other record will change."


def perform(
    message: str, action: Callable[[], Record], reason: str = "", *, is_new: bool = False
) -> Done:
    """`message` is formatted with the action's record."""
    with history.collecting() as entries, history.because(reason):
        record = action()
    if not entries:
        return Done("Nothing changed, since it is so already.", changed=False)
    others = [entry for entry in entries if entry.record != record.pk]
    also = f" Also: {_summary(others)}" if others else ""
    return Done(message.format(record) + also, record if is_new else None)


def _owner(record: Record) -> str:
    """Of the domain of a claim or a delegation."""
    owner = hasattr(record, "domain") and owner_of(record.domain)
    return owner.organization_id if owner else "nobody"


def _rows(entries: list[HistoryEntry]) -> list[tuple[str, Link, str, Record]]:
    records: dict[str, Any] = find_all([entry.record for entry in entries])
    organizations = find_all({record.organization_id for record in records.values()})
    rows = []
    for entry in entries:
        record = records[entry.record]
        name = record.trust_domain if isinstance(record, Binding) else record.domain
        link = Link(name, type(record), record.pk)
        rows.append((_kind(entry), link, entry.change, organizations[record.organization_id]))
    return rows


def _kind(entry: HistoryEntry) -> str:
    return str(BY_PREFIX[entry.record.partition("_")[0]]._meta.model_name)


def _summary(entries: list[HistoryEntry]) -> str:
    counts = Counter((_kind(entry), entry.change) for entry in entries)
    return ", ".join(f"{many(n, kind)} {change}" for (kind, change), n in counts.items()) + "."
