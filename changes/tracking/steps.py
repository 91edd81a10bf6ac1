"""Works out which record each outbox row is about, and reads in bulk what describing it needs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.db.models import Model

from changes.feeds import Source
from changes.tracking import describing, images, keys
from changes.tracking.captures import Capture, captures, reads_stored
from changes.tracking.describing import Described, attempt
from changes.tracking.keys import Key
from changes.tracking.outbox import Operation, Write
from changes.utils.chunks import CHUNK
from changes.utils.rows import fetch_related


@dataclass(slots=True)
class Step:
    """One write to one record, or several that are described together from the stored record."""

    write: Write
    row_id: str = ""
    described: Described | None = None
    # A write with images of its own has their values, and the records that they make.
    old: images.Values | None = None
    new: images.Values | None = None
    record: Model | None = None
    previous: Model | None = None
    # A step that reads the stored record has its key, its rows' operations, and for `previous`
    # the earliest old value of each field.
    key: Key | None = None
    operations: set[str] = field(default_factory=set)
    before: dict[str, Any] = field(default_factory=dict)
    # A write to a related row has touched the record.
    by_relation: bool = False
    # The outbox rows that are finished when this step is.
    ids: list[int] = field(default_factory=list)


class Steps:
    """The steps for one source's rows of a batch."""

    def __init__(self, source: Source, writes: Sequence[Write], ahead: dict[int, Described]):
        self.source, self.own, self.writes = source, captures(source)[""], writes
        self.steps: list[Step] = []
        self.stored: dict[str, Step] = {}
        # Keys of further records that related rows touched, too many for one batch.
        self.overflow: list[Iterator[Key]] = []
        # A row could not be traced to its record, so only comparing all of them will do.
        self.lost_track = False

        imaged, others = [], defaultdict(list)
        for write in writes:
            if write.link or reads_stored(source):
                others[write.link].append(write)
            elif described := ahead.get(write.id) or _described(write):
                self.steps.append(Step(write, described.row_id, described, ids=[write.id]))
            elif write.stamp == self.own.stamp:
                imaged.append(Step(write, ids=[write.id]))
            else:
                others[""].append(write)
        self._identify(imaged)
        for link, group in sorted(others.items()):
            if link not in captures(source):
                self.lost_track = True
            elif link:
                self.lost_track |= not attempt(
                    partial(self._follow, captures(source)[link], group), False
                )
            else:
                self._collect(group)

    def read_old(self, steps: Sequence[Step]) -> None:
        wanted = [
            step
            for step in steps
            if step.old is None and step.write.old_image and step.write.stamp == self.own.stamp
        ]
        values = images.read(self.own, [step.write.old_image for step in wanted])
        for step, old in zip(wanted, values, strict=True):
            step.old = old

    def mixes_states(self, step: Step) -> bool:
        """Whether the step's images were completed from the stored row, in a feed with scopes."""
        records = filter(None, (step.record, step.previous) if self.source.feed.scopes else ())
        return any(images.was_completed(self.own, record) for record in records)

    def _identify(self, steps: list[Step]) -> None:
        model, own = self.source.model, self.own
        written = [step for step in steps if step.write.new_image]
        news = images.read(own, [step.write.new_image for step in written])
        for step, new in zip(written, news, strict=True):
            step.new, step.record = new, attempt(partial(images.record, own, new), None)
        needs_old = describing.needs_old(self.source)
        self.read_old([step for step in steps if needs_old or not step.write.new_image])
        if related := self.source.select_related:
            records = [step.record for step in written if step.record is not None]
            attempt(lambda: fetch_related(records, related), None)

        places = [own.fields.index(field) for field in own.key_fields]
        for step in steps:
            values = step.new or step.old
            key = tuple([values[n] for n in places]) if isinstance(values, list) else None
            key = key or keys.parse(model, step.write.row_key)
            step.row_id = keys.row_id(model, key) if key else step.write.row_key
        self.steps += steps

    def _collect(self, writes: list[Write]) -> None:
        """Rows of the source's own table that call for the stored record."""
        imaged = [write for write in writes if write.old_image or write.new_image]
        pairs = [(write, write.new_image or write.old_image) for write in imaged]
        found = self._values(self.own, pairs, self.own.key_fields)
        from_image = {write.id: key for write, key in zip(imaged, found, strict=True)}
        olds = self._olds(self.own, writes)
        for write in writes:
            key = from_image.get(write.id, keys.parse(self.source.model, write.row_key))
            # If a migration has changed the key's type, no record has this key any more.
            if key is None and write.operation == Operation.COMPARE:
                self.steps.append(
                    Step(write._replace(operation=Operation.DELETE), write.row_key, ids=[write.id])
                )
            elif key:
                step = self._stored_step(write, key, write.operation)
                step.ids.append(write.id)
                if not reads_stored(self.source):
                    # Writes with states of their own may lie between, and must come first.
                    step.write = write
                step.described = _described(write) or step.described
                step.before = olds.get(write.id, {}) | step.before
            else:
                self.lost_track = True

    def _follow(self, capture: Capture, writes: list[Write]) -> bool:
        """Add the records that rows of another table lead to. Returns whether all were traced."""
        pairs = [(w, image) for w in writes for image in (w.old_image, w.new_image) if image]
        found = self._values(capture, pairs, [capture.anchor])
        traced = None not in found and len({write.id for write, _ in pairs}) == len(writes)
        # SQLite lets another program store a foreign key that is no key at all.
        prepare = capture.anchor.get_prep_value
        anchors = {v[0] for v in found if v and attempt(partial(prepare, v[0]), None) is not None}
        touched = capture.leads_to(anchors)
        first = list(touched[: CHUNK + 1])
        if len(first) > CHUNK:
            self.overflow.append(touched.iterator(CHUNK))
            return traced
        steps = [self._stored_step(writes[0], key, Operation.UPDATE) for key in first]
        for step in steps:
            step.by_relation = True
        if capture.is_parent and (olds := self._olds(capture, writes)):
            anchor = capture.anchor.attname
            earliest = {old[anchor]: old for old in reversed(olds.values())}
            parents = dict(zip(first, touched.values_list(anchor, flat=True), strict=False))
            for step in steps:
                step.before = earliest.get(parents.get(step.key), {}) | step.before
        return traced

    def _stored_step(self, write: Write, key: Key, operation: str) -> Step:
        row_id = keys.row_id(self.source.model, key)
        if row_id not in self.stored:
            self.stored[row_id] = Step(write, row_id, key=key)
            self.steps.append(self.stored[row_id])
        self.stored[row_id].operations.add(operation)
        return self.stored[row_id]

    def _olds(self, capture: Capture, writes: list[Write]) -> dict[int, dict[str, Any]]:
        """For `previous`: the values that each of these writes replaced."""
        usable = [w for w in writes if w.old_image and w.stamp == capture.stamp]
        usable = usable if self.source.takes_previous else []
        rows = images.read(capture, [write.old_image for write in usable])
        return {
            write.id: dict(zip(capture.attnames, values, strict=True))
            for write, values in zip(usable, rows, strict=True)
            if isinstance(values, list)
        }

    def _values(
        self, capture: Capture, pairs: list[tuple[Write, images.Image]], fields: list[Any]
    ) -> list[Key | None]:
        """A few columns of each image, or None if a migration has left them unreadable."""
        writes, texts = [write for write, _ in pairs], [text for _, text in pairs]
        rows = images.read(capture, texts, fields)
        return [
            # On PostgreSQL a renamed column reads as null.
            None
            if isinstance(row, Exception) or (None in row and write.stamp != capture.stamp)
            else tuple(row)
            for write, row in zip(writes, rows, strict=True)
        ]


def _described(write: Write) -> Described | None:
    return Described.loads(write.described) if write.described else None
