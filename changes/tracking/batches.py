"""Turns a run of outbox rows into events, in the order of their ids."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from django.db import DatabaseError, Error

from changes.feeds import Feed, Source
from changes.models import Rewrite
from changes.tracking import keys, outbox, snapshots
from changes.tracking.describing import Described, Draft, attempt
from changes.tracking.outbox import Operation, Write
from changes.tracking.steps import Steps
from changes.tracking.telling import Teller, describe_images
from changes.utils.primary import reading_primary
from changes.utils.statements import Statements


class Batch:
    """Use it only under the lock of the feed's head."""

    def __init__(self, feed: Feed, writes: Sequence[Write]) -> None:
        self.feed, self.writes = feed, writes
        # Each with the label of its record's model.
        self.events: list[tuple[str, Draft]] = []
        # The name of each record that could not be described, with the error.
        self.failures: list[tuple[str, Exception]] = []
        # Whether the batch has left work in the outbox, or added some.
        self.unfinished = False
        self.tellers: list[Teller] = []
        self.done: set[int] = set()

    @reading_primary()
    def describe(
        self, ahead: dict[int, Described], seconds: float, *, knows_all: bool, is_filling: bool
    ) -> None:
        """Fill `events`."""
        deadline = time.monotonic() + seconds
        self.tellers = tellers = [
            Teller(Steps(source, writes, ahead), knows_all=knows_all, is_filling=is_filling)
            for source, writes in _by_source(self.feed, self.writes).items()
        ]
        queue = [(teller, step) for teller in tellers for step in teller.steps.steps]
        queue.sort(key=lambda pair: pair[1].write.id)
        self.done = done = {write.id for write in self.writes}
        for index, (teller, step) in enumerate(queue):
            if index and time.monotonic() > deadline:
                done.difference_update(step.ids)
                if step.by_relation:
                    # The related row that touched this record is finished with the batch.
                    teller.again.append((Operation.UPDATE, step.row_id))
                continue
            try:
                teller.tell(step)
            except Error:
                raise
            except Exception as error:
                self.failures.append((f"{teller.source.label} {step.row_id[:200]!r}", error))
                teller.give_up(step)
            self.events += [(teller.source.label, event) for event in teller.events]

        self.unfinished = len(done) < len(self.writes)
        for teller in tellers:
            self._finish(teller)

    def save(self, statements: Statements, positions: Sequence[int]) -> None:
        """Add the writes that must commit with the events, which have these positions."""
        by_id = {event.uid: at for at, (_, event) in zip(positions, self.events, strict=True)}
        early_places = snapshots.early_places(self.feed)
        for teller in self.tellers:
            teller.save(statements, by_id, early_places)
        outbox.remove(self.done, statements)

    def _finish(self, teller: Teller) -> None:
        source, steps = teller.source, teller.steps
        if again := teller.again + teller.reused_keys():
            outbox.request(source, again)
        for touched in steps.overflow:
            ids = (keys.row_id(source.model, key) for key in touched)
            outbox.request(source, ((Operation.UPDATE, row_id) for row_id in ids))
        self.unfinished |= bool(again or steps.overflow)
        if steps.lost_track:
            Rewrite.note(source.label)


@reading_primary()
def describe_ahead(feed: Feed, writes: Sequence[Write], seconds: float) -> dict[int, Described]:
    """Descriptions from images, by outbox id. They depend on no order, so this needs no lock."""
    found: dict[int, Described] = {}
    deadline = time.monotonic() + seconds
    written = [w for w in writes if w.new_image and not w.described and not w.link]
    for source, group in _by_source(feed, written).items():
        steps = Steps(source, group, {})
        for step in steps.steps:
            if time.monotonic() > deadline:
                return found
            if step.new and (described := attempt(partial(describe_images, steps, step), None)):
                found |= {} if steps.mixes_states(step) else {step.write.id: described}
    return found


def _by_source(feed: Feed, writes: Sequence[Write]) -> dict[Source, list[Write]]:
    sources = {source.name: source for source in feed.sources}
    groups = defaultdict(list)
    for write in writes:
        if write.source not in sources:
            raise DatabaseError(
                f"The outbox holds a write to {write.source}, which this code does not track. "
                "Restart with the code that does, or run manage.py migrate to drop it."
            )
        if write.operation != Operation.CONFLICT:
            groups[sources[write.source]].append(write)
    return groups
