"""What an action did or would do. Both come from the history that the action itself writes."""

from collections import Counter
from collections.abc import Callable, Iterator

from django.db import transaction

from changes.admin.declaring import Done
from changes.admin.markup import Table, many
from changes.errors import Refusal
from feedsite.directory.actions import history
from feedsite.directory.actions.records import BY_PREFIX, find_any, locked
from feedsite.directory.models import HistoryEntry, Record

MOST_SHOWN = 50


def rehearse(
    record: Record, action: Callable[[], object], promise: str = ""
) -> Iterator[str | Table]:
    """Runs it and rolls it back, so that a preview cannot differ from the real thing."""
    try:
        with locked(), history.collecting() as entries:
            action()
            transaction.set_rollback(True)
    except Refusal as refusal:
        yield f"As things stand, this will be refused: {refusal}"
        return
    yield promise
    # A new delegation cannot be shown, since it was rolled back.
    if others := [it for it in entries if it.record != record.pk and it.change != "granted"]:
        rows = [(_kind(it), find_any(it.record), it.change) for it in others[:MOST_SHOWN]]
        yield Table("It will also change", ("Kind", "Name", "Will be"), rows, _summary(others))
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


def _kind(entry: HistoryEntry) -> str:
    return str(BY_PREFIX[entry.record.partition("_")[0]]._meta.model_name)


def _summary(entries: list[HistoryEntry]) -> str:
    counts = Counter((_kind(entry), entry.change) for entry in entries)
    return ", ".join(f"{many(n, kind)} {change}" for (kind, change), n in counts.items()) + "."
