"""Decides what readers are told for each of one source's steps."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from django.core.exceptions import ObjectDoesNotExist
from django.db import DataError, Error
from django.db.models import Model

from changes.tracking import describing, images, keys, latest, outbox, snapshots
from changes.tracking.captures import reads_stored
from changes.tracking.describing import FAILED, Described, Draft, attempt, describe
from changes.tracking.history import announced
from changes.tracking.latest import Latest
from changes.tracking.outbox import CHANGES, Operation
from changes.tracking.steps import Step, Steps
from changes.utils.statements import Statements


def describe_images(steps: Steps, step: Step) -> Described:
    own, write = steps.own, step.write
    if step.record is None and step.new:
        step.record = images.record(own, step.new)
    if step.previous is None and step.old and (not step.new or describing.needs_old(steps.source)):
        step.previous = images.record(own, step.old)
    change = CHANGES[write.operation]
    return describing.describe_write(steps.source, step.previous, step.record, change, write.time)


class Teller:
    """Use it only under the lock of the feed's head."""

    def __init__(self, steps: Steps, *, knows_all: bool, is_filling: bool) -> None:
        self.steps, self.source = steps, steps.source
        # Nobody has read the snapshot yet, so records may join it without an event.
        self.is_filling = is_filling
        # Whether every record that readers hold has a latest description.
        self.knows_all = knows_all and not self.source.append_only
        self.known = latest.load(self.source, {step.row_id for step in steps.steps})
        self.loaded = dict(self.known)
        self.changed: dict[str, Latest | None] = {}
        # By row, the id of the event that a snapshot now shows.
        self.shown: dict[str, str] = {}
        # Operations to take up in a later batch, each with a row id.
        self.again: list[tuple[str, str]] = []
        self.deleted_ids: set[str] = set()
        self.events: list[Draft] = []

        if self.source.feed.scopes or self.source.key != "pk":
            steps.read_old([s for s in steps.steps if not s.key and not self._can_delete(s)])
        self.records: dict[str, Model | Exception] = {}
        # Rows whose stored state belongs after a write that is still to come.
        self.overtaking: set[str] = set()
        self._read_stored(list(steps.stored.values()))
        wanted = [s.row_id for s in steps.stored.values() if Operation.BASELINE in s.operations]
        ids = [attempt(partial(self._record_id, row_id), "") for row_id in wanted]
        self.announced = announced(self.source, ids) if ids else set()

    def tell(self, step: Step) -> None:
        """Fill `events`. If the describe function raises, the events so far stay there."""
        self.events = []
        if step.write.unsure and not step.key:
            self.again.append((Operation.COMPARE, step.row_id))
        if step.key:
            self._tell_stored(step)
        elif step.described:
            self._accept(step, step.described)
        else:
            self._tell_images(step)

    def give_up(self, step: Step) -> None:
        """Remember that the record could not be described."""
        last = self.known.get(step.row_id) or Latest(step.row_id, "", "", FAILED)
        gone = (
            step.row_id not in self.records
            if step.key
            else step.write.operation == Operation.DELETE
        )
        unknown = Latest(last.record_id, last.scope_keys, "", last.deletion)
        self._keep(step, None if gone else unknown)

    def save(
        self, statements: Statements, positions: Mapping[str, int], early_places: Iterator[int]
    ) -> None:
        """`positions` has those of the batch's events, by id."""
        for row_id, it in self.changed.items():
            if it and it.payload and it.place is None:
                place = (
                    positions[self.shown[row_id]] if row_id in self.shown else next(early_places)
                )
                self.changed[row_id] = it._replace(place=place)
        latest.save(self.source, self.changed, statements)
        snapshots.index(self.source.feed, self.loaded, self.changed, statements)

    def reused_keys(self) -> list[tuple[str, str]]:
        """Records whose key another record's deletion has just taken from readers, as in a swap."""
        source = self.source
        if source.key == "pk" or not self.deleted_ids:
            return []
        rows = source.records().filter
        holders: list[Model] = attempt(
            lambda: list(rows(**{f"{source.key}__in": self.deleted_ids})), []
        )
        ids = [keys.row_id_of(source.model, record) for record in holders]
        self.loaded = latest.load(source, ids) | self.loaded
        known = self.loaded | self.changed
        lost = {id: it for id in ids if (it := known.get(id)) and it.record_id in self.deleted_ids}
        # Readers have dropped these records. A digest that matches nothing gets them sent again.
        self.changed |= {id: it._replace(digest="lost") for id, it in lost.items()}
        return [(Operation.UPDATE, id) for id in lost]

    def _tell_images(self, step: Step) -> None:
        deleted = step.write.operation == Operation.DELETE
        if deleted and self._can_delete(step):
            return self._delete(step)
        try:
            described = describe_images(self.steps, step)
        except Error:
            raise
        except Exception as error:
            # What it read may have gone since. That is no loss if a later write says how things
            # stand, or if readers never heard of the record.
            vanished = isinstance(error, ObjectDoesNotExist) or not self._exists(step)
            never_told = deleted and self.knows_all and step.row_id not in self.known
            if vanished and (never_told or self._is_superseded(step)):
                return None
            raise
        # Deferred fields came from a newer row. Skip it, or old scopes would see newer values.
        if self.steps.mixes_states(step) and self._is_superseded(step):
            return None
        return self._accept(step, described)

    def _exists(self, step: Step) -> bool:
        key = keys.parse(self.source.model, step.row_id)
        return not key or keys.having(self.source.records(), [key]).exists()

    def _is_superseded(self, step: Step) -> bool:
        row_key = step.write.row_key
        pending = outbox.states(self.source, [row_key], self.steps.own.stamp)
        return pending.get(row_key, (0, 0))[1] > step.write.id

    def _tell_stored(self, step: Step) -> None:
        try:
            self._describe_stored(step)
        except (Error, latest.Undeletable):
            raise
        except Exception:
            # Nothing is locked, so the record may have changed between two queries.
            self._read_stored([step])
            self._describe_stored(step)

    def _describe_stored(self, step: Step) -> None:
        source, operations, last = self.source, step.operations, self.known.get(step.row_id)
        if step.row_id in self.overtaking:
            self.again += [(asked, step.row_id) for asked in sorted(operations - CHANGES.keys())]
            return
        if (record := self.records.get(step.row_id)) is None:
            if last and step.described:
                self._accept(step, step.described)
            elif last:
                self._delete(step)
            return
        if isinstance(record, Exception):
            raise images.Unreadable(record)

        record_id = describing.record_id_of(source, record)
        is_new = not last or last.record_id != record_id
        if operations & CHANGES.keys():
            is_new = is_new and (self.knows_all or bool(last) or Operation.INSERT in operations)
            previous = None if is_new else _before(record, step)
            self._accept(step, self._describe(step, record, previous))
        elif Operation.BASELINE in operations and record_id not in self.announced:
            self._accept(step, self._describe(step, record))
        elif source.append_only:
            return
        elif Operation.COMPARE in operations:
            self._compare(step, record, None if is_new else last)
        elif not last:
            state = attempt(partial(self._describe, step, record), None)
            unknown = Latest(record_id, "", "", FAILED)
            self._keep(step, latest.next_description(None, state) if state else unknown)
            if state:
                self._add_to_snapshot(step, state)

    def _compare(self, step: Step, record: Model, last: Latest | None) -> None:
        describe_state = partial(self._describe, step, record)
        # Readers have been told to resync for this record once already.
        state = attempt(describe_state, None) if last and not last.digest else describe_state()
        if state is None:
            return
        if not last:
            self._accept(step, state)
        elif state.digest != last.digest:
            update = self._describe(step, record, record)
            self._accept(step, update if update.event else state)
        else:
            if state.event and state.event.scope_keys == last.scope_keys:
                self._keep(step, last._replace(deletion=state.deletion))
            self._add_to_snapshot(step, state)

    def _add_to_snapshot(self, step: Step, state: Described) -> None:
        last, event = self.known.get(step.row_id), state.event
        if self.source.feed.snapshot and last and not last.payload and event and event.is_shown:
            if self.is_filling:
                self._keep(step, snapshots.showing(self.source, last, event))
            else:
                self._accept(step, state)

    def _describe(self, step: Step, record: Model, previous: Model | None = None) -> Described:
        change = "created" if previous is None else "updated"
        return describe(self.source, record, change, previous, step.write.time)

    def _accept(self, step: Step, described: Described) -> None:
        last = self.known.get(step.row_id)
        if not self._can_delete(step):
            last = self._from_old_image(step, last)
        if described.event:
            self.announced.add(described.record_id)
        if self.source.feed.snapshot:
            return self._accept_for_copies(step, last, described)
        self._keep(step, latest.next_description(last, described))
        try:
            if last:
                farewells = latest.farewells(self.source, last, described, step.write.time)
                self._emit(farewells, "deleted")
        finally:
            if described.event:
                self._emit([described.event], described.change)

    def _accept_for_copies(self, step: Step, last: Latest | None, described: Described) -> None:
        events, following = snapshots.tell(self.source, last, described, step.write.time)
        self._keep(step, following)
        for event, change in events:
            self._emit([event], change)
            if event.is_shown and change != "deleted":
                self.shown[step.row_id] = event.uid

    def _delete(self, step: Step) -> None:
        self._emit(
            latest.deletion(self.source, self.known[step.row_id], step.write.time), "deleted"
        )
        self._keep(step, None)

    def _emit(self, events: list[Draft], change: str) -> None:
        for event in events:
            is_marked = self.source.feed.snapshot
            self.events.append(snapshots.marked(self.source, event, change) if is_marked else event)
            if not event.scoped_only:
                note = self.deleted_ids.add if change == "deleted" else self.deleted_ids.discard
                note(event.record_id)

    def _keep(self, step: Step, description: Latest | None) -> None:
        if self.source.append_only or len(step.row_id.encode()) > latest.LONGEST_KEY:
            return
        self.changed[step.row_id] = description
        if description:
            self.known[step.row_id] = description
        else:
            self.known.pop(step.row_id, None)

    def _can_delete(self, step: Step) -> bool:
        last = self.known.get(step.row_id)
        return last is not None and (last.deletion != FAILED or bool(last.payload))

    def _from_old_image(self, step: Step, last: Latest | None) -> Latest | None:
        """What readers must be taken to hold, where no usable description was kept."""

        def describe_old() -> Latest | None:
            if step.old is None or step.write.operation != Operation.UPDATE:
                return last
            old = describe(
                self.source, record := images.record(self.steps.own, step.old), "created"
            )
            deletion = describing.deletion_of(self.source, record)
            if images.was_completed(self.steps.own, record):
                deletion = FAILED
            found = last or latest.next_description(None, old)
            return found and found._replace(deletion=deletion)

        return attempt(describe_old, last)

    def _read_stored(self, steps: list[Step]) -> None:
        source, wanted = self.source, [step.key for step in steps if step.key]
        if not wanted:
            return
        for step in steps:
            self.records.pop(step.row_id, None)
        try:
            for record in keys.having(source.records().order_by(), wanted):
                self.records[keys.row_id_of(source.model, record)] = record
        except Exception as error:
            if isinstance(error, Error) and not isinstance(error, DataError):
                raise
            # A value that Django cannot read must not hold up the other records.
            if len(steps) == 1:
                self.records[steps[0].row_id] = error
            for step in steps if len(steps) > 1 else ():
                self._read_stored([step])
        if not reads_stored(source):
            self._find_overtaking(steps)

    def _find_overtaking(self, steps: list[Step]) -> None:
        """Call it after reading the records, so that it covers every write that they show."""
        stamp = self.steps.own.stamp
        by_key = {keys.row_key(self.source.model, step.key): step for step in steps if step.key}
        in_batch = Counter(w.row_key for w in self.steps.writes if w.stamp == stamp or w.described)
        for row_key, (count, last) in outbox.states(self.source, by_key, stamp).items():
            # One with a lower id may have committed since the batch was read.
            if last > by_key[row_key].write.id or count > in_batch[row_key]:
                self.overtaking.add(by_key[row_key].row_id)

    def _record_id(self, row_id: str) -> str:
        record = self.records.get(row_id)
        return describing.record_id_of(self.source, record) if isinstance(record, Model) else ""


def _before(record: Model, step: Step) -> Model:
    """The record with the old values of whichever of its fields were written."""
    if not step.before:
        return record
    previous = copy.copy(record)
    previous._state.fields_cache = {}
    vars(previous).update(step.before)
    return previous
