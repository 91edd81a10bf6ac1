"""What was taken back after a backup was made, and would return with it."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Q, QuerySet

from changes.conf import conf
from changes.models import Epoch, TakeBack
from changes.recovery import journal, takebacks
from changes.recovery.journal import Entry
from changes.recovery.takebacks import Kind
from changes.utils.chunks import CHUNK

# The name of a kind, and a record's key.
Subject = tuple[str, str]


class Carrying:
    """Between two databases, by alias: the one that is replaced, and the one that replaces it."""

    def __init__(self, replaced: str, restored: str) -> None:
        self.replaced, self.restored = replaced, restored
        ours, theirs = (
            Epoch.objects.using(alias).earliest().token for alias in (replaced, restored)
        )
        self.is_same_node = ours == theirs
        # This host's journal counts too, since the replaced database may be an empty stand-in.
        recorded = journal.read(theirs) if conf.STATE_DIR else ()
        own = takebacks.missing(_entries(replaced), restored) if self.is_same_node else []
        tokens = {entry.token for entry in own}
        self.lost = [
            e for e in takebacks.missing(recorded, restored) if e.token not in tokens
        ] + own

        differing = {
            (kind.name, key)
            for kind in takebacks.registry.values()
            for key in self._differing(kind)
        }
        # A backup may be the newer of the two, as when a restore is itself undone.
        newer = {(e.kind, e.record) for e in takebacks.missing(_entries(restored), replaced)}
        self.subjects = takebacks.standing(self.lost) | (
            differing - newer - self._undone(differing)
        )

    def __iter__(self) -> Iterator[str]:
        for kind, record in takebacks.exposed(self.subjects, self.restored):
            yield _words(kind, record)

    def carry_over(self) -> Iterator[str]:
        takebacks.adopt(self.lost)
        for kind, record in takebacks.exposed(self.subjects):
            records = kind.model._base_manager.using(self.replaced)
            before = records.filter(**{kind.key: getattr(record, kind.key)}).first()
            kind.repeat(record, before if self.is_same_node or not kind.is_local else None)
            yield _words(kind, record)

    def leave_undone(self) -> None:
        """Recorded as reversed, or the next host to notice the restore would carry them over."""
        takebacks.adopt(self.lost)
        for kind in takebacks.registry:
            ids = sorted(key for name, key in self.subjects if name == kind)
            takebacks.note(kind, ids, is_reversal=True)

    def _differing(self, kind: Kind) -> Iterator[str]:
        """By state, which also finds what no action noted, such as a change by SQL."""
        if kind.is_local and not self.is_same_node:
            return
        now, then = (kind.model._base_manager.using(a) for a in (self.replaced, self.restored))
        columns = (kind.key, kind.field or kind.key)
        for chunk in _pages(now.filter(kind.taken or Q()).values_list("pk", *columns)):
            values = {key: value for _, key, value in chunk}
            twins = then.filter(kind.exposed, **{f"{kind.key}__in": values}).values_list(*columns)
            yield from (str(key) for key, old in twins if not kind.field or old != values[key])

    def _undone(self, subjects: set[Subject]) -> set[Subject]:
        """Replacements that an exact restore has undone. Their older value is the one in force."""
        kinds = [kind.name for kind in takebacks.registry.values() if kind.field]
        entries = [e for e in _entries(self.replaced, kind__in=kinds) if e[2:4] in subjects]
        return {(entry.kind, entry.record) for entry in entries} - takebacks.standing(entries)


def _entries(alias: str, **filters: Any) -> Iterator[Entry]:
    rows = TakeBack.objects.using(alias).filter(**filters).values_list(*Entry._fields)
    return (Entry(*row) for chunk in _pages(rows) for row in chunk)


def _pages(rows: QuerySet[Any, Any]) -> Iterator[list[Any]]:
    """Of rows that begin with their primary key. A pooler would not keep a cursor between them."""
    remaining = rows = rows.order_by("pk")
    while chunk := list(remaining[:CHUNK]):
        yield chunk
        remaining = rows.filter(pk__gt=chunk[-1][0])


def _words(kind: Kind, record: Any) -> str:
    return f"{kind.noun} of {getattr(record, kind.key)}"
