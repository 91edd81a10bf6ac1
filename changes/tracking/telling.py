"""Decides what readers are told for each of one source's steps."""

import copy
from collections.abc import Sequence
from functools import partial

from django.core.exceptions import ObjectDoesNotExist
from django.db import Error
from django.db.models import Model

from changes.feeds import Source
from changes.models import Event
from changes.tracking import describing, images, keys, latest, outbox
from changes.tracking.captures import reads_stored
from changes.tracking.describing import FAILED, Described, Draft, attempt, describe
from changes.tracking.latest import Latest
from changes.tracking.outbox import CHANGES, Operation
from changes.tracking.steps import Step, Steps
from changes.utils.among import among


def describe_images(steps: Steps, step: Step) -> Described:
    assert step.new or step.old
    return describing.describe_write(
        steps.source,
        lambda: images.record(steps.own, step.old or []),
        lambda: images.record(steps.own, step.new or []) if step.record is None else step.record,
        CHANGES[step.write.operation],
        step.write.time,
    )


def events_of(source: Source, record_ids: Sequence[str], *fields: str) -> list[tuple[str, ...]]:
    """The record id and these fields of each event about these records."""
    # By record id alone, so that the planner has one index to choose from.
    events = Event.objects.filter(among("record_id", record_ids))
    rows = events.values_list("feed", "record_type", "record_id", *fields)
    return [row[2:] for row in rows if row[:2] == (source.feed.name, source.label)]


class Teller:
    """Use it only under the lock of the feed's head."""

    def __init__(self, steps: Steps, *, knows_all: bool) -> None:
        self.steps, self.source = steps, steps.source
        # Whether every record that readers hold has a latest description.
        self.knows_all = knows_all and not self.source.append_only
        self.known = latest.load(self.source, {step.row_id for step in steps.steps})
        self.changed: dict[str, Latest | None] = {}
        # Operations to take up in a later batch, each with a row id.
        self.again: list[tuple[str, str]] = []
        self.deleted_ids: set[str] = set()
        self.events: list[Draft] = []

        if self.source.feed.scopes or self.source.key != "pk":
            steps.read_old([s for s in steps.steps if not s.key and not self._can_delete(s)])
        self.records: dict[str, Model | Exception] = {}
        self.newest: dict[str, int] = {}
        self._read_stored(list(steps.stored.values()))
        wanted = [s.row_id for s in steps.stored.values() if Operation.BASELINE in s.operations]
        ids = [attempt(partial(self._record_id, row_id), "") for row_id in wanted]
        self.announced = {event[0] for event in events_of(self.source, ids)} if ids else set()

    def tell(self, step: Step) -> list[Draft]:
        """Raises what the describe function raises, leaving any events so far in `events`."""
        self.events = []
        if step.write.unsure and not step.key:
            self.again.append((Operation.COMPARE, step.row_id))
        if step.key:
            self._tell_stored(step)
        elif step.described:
            self._accept(step, step.described)
        else:
            self._tell_images(step)
        return self.events

    def give_up(self, step: Step) -> None:
        """Remember that the record could not be described."""
        last = self.known.get(step.row_id) or Latest(step.row_id, "", "", FAILED)
        gone = step.row_id not in self.records if step.key else step.write.operation == "delete"
        self._keep(step, None if gone else last._replace(digest=""))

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
        known = latest.load(source, ids) | self.changed
        held = [(row_id, known.get(row_id)) for row_id in ids]
        return [
            (Operation.UPDATE, id) for id, it in held if it and it.record_id in self.deleted_ids
        ]

    def _tell_images(self, step: Step) -> None:
        deleted = step.write.operation == Operation.DELETE
        if deleted and self._can_delete(step):
            return self._delete(step)
        try:
            described = describe_images(self.steps, step)
        except ObjectDoesNotExist:
            # A relation has gone since. That is no loss if a later write says how things stand,
            # or if readers never heard of the record.
            row_key = step.write.row_key
            newest = outbox.newest(self.source, [row_key], self.steps.own.stamp).get(row_key, 0)
            never_told = deleted and self.knows_all and step.row_id not in self.known
            if newest > step.write.id or never_told:
                return None
            raise
        return self._accept(step, described)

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
        assert step.key
        if self.newest.get(keys.row_key(source.model, step.key), 0) > step.write.id:
            # The stored state belongs after a write that is still to come.
            self.again += [(asked, step.row_id) for asked in sorted(operations - CHANGES.keys())]
            return
        if (record := self.records.get(step.row_id)) is None:
            if last and step.described:
                self._accept(step, step.described)
            elif last:
                self._delete(step)
            return
        if isinstance(record, Exception):
            raise record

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
            self._keep(step, latest.following(None, state) if state else unknown)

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
        elif state.event and state.event.scope_keys == last.scope_keys:
            self._keep(step, last._replace(deletion=state.deletion))

    def _describe(self, step: Step, record: Model, previous: Model | None = None) -> Described:
        change = "created" if previous is None else "updated"
        return describe(self.source, record, change, previous, step.write.time)

    def _accept(self, step: Step, described: Described) -> None:
        last = self.known.get(step.row_id)
        if not self._can_delete(step):
            last = self._from_old_image(step, last)
        self._keep(step, latest.following(last, described))
        try:
            if last:
                self._emit(latest.farewells(self.source, last, described, step.write.time), True)
        finally:
            if described.event:
                self.announced.add(described.record_id)
                self._emit([described.event], described.change == "deleted")

    def _delete(self, step: Step) -> None:
        self._emit(latest.deletion(self.source, self.known[step.row_id], step.write.time), True)
        self._keep(step, None)

    def _emit(self, events: list[Draft], are_deletions: bool) -> None:
        self.events += events
        for event in events:
            if not event.scoped_only:
                note = self.deleted_ids.add if are_deletions else self.deleted_ids.discard
                note(event.record_id)

    def _keep(self, step: Step, description: Latest | None) -> None:
        if self.source.append_only:
            return
        self.changed[step.row_id] = description
        if description:
            self.known[step.row_id] = description
        else:
            self.known.pop(step.row_id, None)

    def _can_delete(self, step: Step) -> bool:
        last = self.known.get(step.row_id)
        return last is not None and last.deletion != FAILED

    def _from_old_image(self, step: Step, last: Latest | None) -> Latest | None:
        """What readers must be taken to hold, where no usable description was kept."""

        def describe_old() -> Latest | None:
            if step.old is None or step.write.operation != Operation.UPDATE:
                return last
            old = describe(
                self.source, record := images.record(self.steps.own, step.old), "created"
            )
            deletion = describing.deletion_of(self.source, record)
            found = last or latest.following(None, old)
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
        except Error:
            raise
        except Exception as error:
            # A value that Django cannot read must not hold up the other records.
            if len(steps) == 1:
                self.records[steps[0].row_id] = error
            for step in steps if len(steps) > 1 else ():
                self._read_stored([step])
        if not reads_stored(source):
            # After the records, so that it covers every write that they show.
            row_keys = [keys.row_key(source.model, key) for key in wanted]
            self.newest |= outbox.newest(source, row_keys, self.steps.own.stamp)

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
