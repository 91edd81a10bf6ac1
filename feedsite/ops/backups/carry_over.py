"""What was taken back after a backup was made, and would return with it."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from changes.models import Epoch, TakeBack
from changes.recovery import identity, journal, takebacks
from changes.recovery.journal import Entry
from changes.recovery.takebacks import Kind
from changes.subscriptions.actions import resume
from changes.subscriptions.models import BaseSubscription, tables
from changes.utils.chunks import in_chunks
from changes.webhooks.actions import REMOVAL
from changes.webhooks.models import Webhook


class CarryOver:
    """Between two databases, by alias: the one that is replaced, and the one that replaces it."""

    def __init__(self, replaced: str, restored: str) -> None:
        self.replaced, self.restored = replaced, restored
        ours, theirs = (
            Epoch.objects.using(alias).earliest().token for alias in (replaced, restored)
        )
        self.is_same_node = ours == theirs
        # This host's journal counts too, since the replaced database may be an empty stand-in.
        recorded = journal.read(theirs)
        own = takebacks.missing(_entries(replaced), restored) if self.is_same_node else []
        tokens = {entry.token for entry in own}
        others = [e for e in takebacks.missing(recorded, restored) if e.token not in tokens]
        self.loss = takebacks.Loss(others + own, restored)

        differing = {
            (kind.name, key)
            for kind in takebacks.registry.values()
            for key in self._differing(kind)
        }
        # A backup may be the newer of the two, as when a restore is itself undone.
        newer = {entry.subject for entry in takebacks.missing(_entries(restored), replaced)}
        self.subjects = self.loss.subjects | (differing - newer - self.loss.renewed)

        # Otherwise the restore would leave these subscriptions silent, with no order to resync.
        then = {it.pk: it.paused for it in _subscriptions(restored)}
        now = _subscriptions(replaced) if self.is_same_node else []
        self.added = [it for it in now if it.pk not in then and (REMOVAL, it.pk) not in newer]
        self.resumed = [
            it
            for it in now
            if then.get(it.pk) and not it.paused and (it.pause_takeback, it.pk) not in newer
        ]
        self.replaced_subscriptions = now

    def __iter__(self) -> Iterator[str]:
        for kind, record in takebacks.exposed(self.subjects, self.restored):
            yield _words(kind, record)
        yield from self._subscriptions()

    def apply(self) -> Iterator[str]:
        self.loss.adopt()
        for kind, record in takebacks.exposed(self.subjects):
            records = kind.records(self.replaced).filter(kind.taken)
            before = records.filter(**{kind.key: getattr(record, kind.key)}).first()
            kind.repeat(record, before if self.is_same_node or not kind.is_local else None)
            yield _words(kind, record)
        for table in tables():
            table.objects.bulk_create([it for it in self.added if type(it) is table])
        for it in self.resumed:
            resume(it)
            # That was no operator's word that this database is the real one.
            type(it).objects.filter(pk=it.pk).update(identity=it.identity)
        self._keep_identities_and_sequences()
        yield from self._subscriptions()

    def _keep_identities_and_sequences(self) -> None:
        """A subscription that could run here still can, and one that was a copy's stays so."""
        accepted = identity.accepted()
        for it in self.replaced_subscriptions:
            restored = type(it).objects.filter(pk=it.pk)
            restored.exclude(identity__in=accepted).update(identity=it.identity)
            if isinstance(it, Webhook):
                restored.filter(sequence__lt=it.sequence).update(sequence=it.sequence)

    def _subscriptions(self) -> list[str]:
        changes = {"addition": self.added, "resumption": self.resumed}
        return [f"{noun} of {it}" for noun, rows in changes.items() for it in rows]

    def leave_undone(self) -> None:
        """Recorded as reversed, or the next restore of an older backup would carry them over."""
        self.loss.adopt()
        found = takebacks.exposed(self.subjects)
        undone = {(kind.name, str(getattr(record, kind.key))) for kind, record in found}
        takebacks.cancel(entry for entry in self.loss.standing if entry.subject in undone)
        self._keep_identities_and_sequences()

    def _differing(self, kind: Kind) -> Iterator[str]:
        """By state, which also finds what no action noted, such as a change by SQL."""
        if kind.is_local and not self.is_same_node:
            return
        now, then = kind.records(self.replaced), kind.records(self.restored)
        columns = (kind.key, kind.field or kind.key)
        for chunk in in_chunks(now.filter(kind.taken).values_list("pk", *columns), itemgetter(0)):
            values = {key: value for _, key, value in chunk}
            twins = then.filter(kind.exposed, **{f"{kind.key}__in": values}).values_list(*columns)
            yield from (str(key) for key, old in twins if not kind.field or old != values[key])


def _subscriptions(alias: str) -> list[BaseSubscription]:
    return [row for table in tables() for row in table.objects.using(alias)]


def _entries(alias: str) -> Iterator[Entry]:
    rows = TakeBack.objects.using(alias).values_list(*Entry._fields)
    return (Entry(*row) for chunk in in_chunks(rows, itemgetter(0)) for row in chunk)


def _words(kind: Kind, record: Any) -> str:
    return f"{kind.noun} of {kind.name_of(record)}"
