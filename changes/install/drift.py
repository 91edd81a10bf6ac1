"""Notices that a watched table has changed in a way that fires no trigger, and asks for a repair.

Examples are a partition that was dropped or attached, values that ALTER TABLE rewrote, and triggers
that were off for a while. Each leaves a trace in the catalog, so no row has to be read.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import OperationalError

from changes.backends import backend
from changes.backends.base import Facts
from changes.capture import triggers
from changes.capture.tables import Capture, column_of
from changes.models import Fingerprint, Head, Rewrite
from changes.utils import catalog_cache, sql
from changes.utils.times import SECOND

# A repair reads the whole view, so a busy one is not repaired more often than this.
VIEW_SECONDS = 30


def note_changes() -> None:
    """Ask for a repair of each source that has drifted. It writes only if something has changed."""
    stored, declared = (
        dict(Fingerprint.objects.values_list("capture", "value")),
        triggers.declared(),
    )
    facts = dict(zip(declared, _facts_of_all(declared), strict=True))
    if first := [(it, new) for it, new in facts.items() if new and it.name not in stored]:
        now = sql.clock()
        rows = [Fingerprint(it.name, _dated(new, now), now) for it, new in first]
        Fingerprint.objects.bulk_create(rows, ignore_conflicts=True)
    for capture, new in facts.items():
        if capture.name in stored and _is_outdated(stored[capture.name], new):
            try:
                with backend.transactions.short(1):
                    _note(capture, _locked(capture))
            except OperationalError as error:
                # After a lost race the old fingerprint stays, so the next check tries again.
                if not sql.lost_race(error):
                    raise


def forget_undeclared() -> None:
    """Delete undeclared captures' fingerprints. Only for `migrate`: `upkeep` may run older code."""
    gone = Fingerprint.objects.exclude(capture__in=[it.name for it in triggers.declared()])
    if gone.exists():
        gone.delete()


@contextmanager
def replacing_triggers(capture: Capture) -> Iterator[None]:
    """Keep triggers installed in this block from counting as drift. Needs a transaction."""
    catalog_cache.discard()
    old, before = _locked(capture), _triggers(_facts_of(capture))
    yield
    after = _triggers(_facts_of(capture))
    for oid, table in (old or {}).get("tables", {}).items():
        if oid in after and table["triggers"] == before.get(oid):
            table["triggers"] = after[oid]
    _note(capture, old)
    Fingerprint.objects.filter(capture=capture.name).update(firing_since=sql.clock())


def _facts_of(capture: Capture) -> Facts | None:
    return next(_facts_of_all([capture]))


def _facts_of_all(captures: Sequence[Capture]) -> Iterator[Facts | None]:
    """The current facts about each capture's table or view. None if it does not exist."""
    for capture, facts in zip(captures, backend.catalog.table_facts(captures), strict=True):
        if columns := backend.triggers.columns(capture.table):
            yield facts | Facts(columns=[columns.get(column_of(it)) for it in capture.watched])
        else:
            yield backend.catalog.view_facts(capture)


def _dated(facts: Facts, now: int) -> Facts:
    return facts | Facts(at=now) if "view" in facts else facts


def _triggers(facts: Facts | None) -> dict[str, str | None]:
    return {oid: table["triggers"] for oid, table in (facts or {}).get("tables", {}).items()}


def _locked(capture: Capture) -> Facts | None:
    """Lock and return the stored fingerprint, so that two hosts do not both note one change."""
    stored = Fingerprint.objects.select_for_update().filter(capture=capture.name).first()
    return stored.value if stored else None


def _note(capture: Capture, old: Facts | None) -> None:
    new = _facts_of(capture)
    if new is None or ("view" in new and not _is_outdated(old, new)):
        return
    if old and _needs_repair(capture, old, new):
        Rewrite.note(capture.source.label, capture.source.feed.name)
    now = sql.clock()
    Fingerprint.objects.bulk_create(
        [Fingerprint(capture.name, _dated(new, now), now)],
        update_conflicts=True,
        update_fields=["value"],
        unique_fields=["capture"],
    )


def _is_outdated(old: Facts | None, new: Facts | None) -> bool:
    if old and new and "view" in old and "view" in new:
        may_differ = new["view"] is None or new["view"] != old["view"]
        return may_differ and abs(sql.clock() - old["at"]) >= VIEW_SECONDS * SECOND
    return new is not None and old != new


def _needs_repair(capture: Capture, old: Facts, new: Facts) -> bool:
    source = capture.source
    if "view" in old or "view" in new:
        # Skip a pruned append_only source: its repair is a new epoch, on every save().
        return not (source.append_only and Head.objects.get(feed=source.feed.name).pruned)
    # An append_only record is never changed or deleted, so only added rows matter.
    if not source.append_only and _may_have_lost_or_changed_rows(old, new):
        return True
    return any(backend.catalog.may_hold_unseen_rows(capture, oid) for oid in _unwatched(old, new))


def _may_have_lost_or_changed_rows(old: Facts, new: Facts) -> bool:
    before, after = old["tables"], new["tables"]
    return (
        (old["columns"], old["catalog"], old["losses"])
        != (new["columns"], new["catalog"], new["losses"])
        or any(
            oid not in after or {**after[oid], "name": table["name"]} != table
            for oid, table in before.items()
        )
        # A new partition that was written and then truncated.
        or any(after[oid]["file"] not in (0, int(oid)) for oid in after.keys() - before.keys())
    )


def _unwatched(old: Facts, new: Facts) -> list[str]:
    """The tables that our triggers may not have watched all the time."""
    if old["catalog"] != new["catalog"]:
        names = {table["name"] for table in old["tables"].values()}
        return [oid for oid, table in new["tables"].items() if table["name"] not in names]
    watched = {(oid, it["attached"], it["triggers"]) for oid, it in old["tables"].items()}
    return [
        oid
        for oid, it in new["tables"].items()
        if (oid, it["attached"], it["triggers"]) not in watched
    ]
