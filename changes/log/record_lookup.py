"""Finds what the tables hold of one record, given only the id that its events carry."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from django.db.models import Model

from changes.capture import images, keys, noticed, outbox
from changes.capture.outbox import Write
from changes.capture.tables import captures
from changes.feeds import Change, Source
from changes.models import Description
from changes.pipeline import affected_records, answers, latest, observation, stored, timeouts
from changes.pipeline.environment import describing
from changes.pipeline.events import INDEXED_LENGTH
from changes.pipeline.latest import Latest
from changes.utils.attempts import attempt

# What the function gives for "created", or what it raised.
State = Change | BaseException | None


@dataclass(frozen=True, slots=True)
class Found:
    """What one source has of a record."""

    source: Source
    record_id: str
    # Both by row id. Only a record that is still stored has a state.
    descriptions: Mapping[str, Latest]
    states: Mapping[str, State]
    # Its rows in the outbox.
    writes: Sequence[Write]

    def is_outdated(self) -> bool:
        """Whether the record has been written or described since. It calls no describe function."""
        row_ids = _row_ids(self.source, self.record_id)
        return (self.descriptions, self.writes) != _stored(self.source, self.record_id, row_ids)


def look_up(source: Source, record_id: str) -> Found:
    noticed.load()
    row_ids = _row_ids(source, record_id)
    # First, so that `is_outdated` notices any write that the states may lack.
    descriptions, writes = _stored(source, record_id, row_ids)
    wanted = keys.parse_all(source.model, row_ids)
    records, states = stored.read(source, wanted) if wanted else {}, dict[str, State]()

    def describe(row_id: str) -> Change | None:
        if isinstance(record := records[row_id], images.Unreadable):
            raise record
        return observation.describe(source, record, "created")

    timeouts.call_each(
        source.feed, iter(records), describe, states.__setitem__, timeouts.after(timeouts.SECONDS)
    )
    return Found(source, record_id, descriptions, states, writes)


def _row_ids(source: Source, record_id: str) -> set[str]:
    with describing(source.feed):
        return _described_rows(source, record_id) | _stored_rows(source, record_id)


def _stored(
    source: Source, record_id: str, row_ids: set[str]
) -> tuple[dict[str, Latest], list[Write]]:
    # In this order, a write that is numbered meanwhile shows in at least one of the two.
    with describing(source.feed):
        writes = list(_pending_writes(source, record_id, row_ids))
    return latest.load(source, row_ids), writes


def _described_rows(source: Source, record_id: str) -> set[str]:
    is_plain = source.key == "pk" and len(keys.columns(source.model)) == 1
    if is_plain and len(record_id) < INDEXED_LENGTH:
        key = keys.parse(source.model, record_id)
        return {keys.row_id(source.model, key)} if key else set()
    # This reads all the source's descriptions. An index for it would slow down every event.
    described = Description.objects.filter(feed=source.feed.name, source=source.name)
    return set(described.filter(record_id=record_id).values_list("row_id", flat=True))


def _stored_rows(source: Source, record_id: str) -> set[str]:
    def find() -> set[str]:
        records = source.records().filter(**{source.key: record_id})
        found = records.values_list(*keys.columns(source.model))
        return {keys.row_id(source.model, key) for key in found}

    return attempt(find, set[str]())


def _pending_writes(source: Source, record_id: str, row_ids: set[str]) -> Iterator[Write]:
    """Those to its own tables. A related row's write holds only keys."""
    links = {link for link, it in captures(source).items() if it.is_parent or not link}
    for writes in outbox.of_source(source):
        own = [(index, write) for index, write in enumerate(writes) if write.link in links]
        for touch in affected_records.trace(source, own).touches:
            has_its_key = source.key != "pk" and record_id in _ids_in(source, touch.write)
            if touch.row_id in row_ids or has_its_key:
                yield touch.write


def _ids_in(source: Source, write: Write) -> set[str]:
    capture = captures(source)[""]
    is_readable = not write.link and write.schema_hash == capture.schema_hash
    texts = [image for image in (write.old_image, write.new_image) if image and is_readable]
    records = [it for it in images.records(capture, texts) if isinstance(it, Model)]
    return {attempt(partial(answers.record_id_of, source, it), "") for it in records}
