"""Loads each write from the row that its trigger copied."""

from collections.abc import Mapping, Sequence

from django.core.exceptions import ObjectDoesNotExist
from django.db import Error
from django.db.models import Model

from changes.capture import images, keys, outbox
from changes.capture.outbox import Operation, Write
from changes.capture.tables import Capture
from changes.feeds import Source
from changes.pipeline import answers, decisions, stored
from changes.pipeline.answers import Described, NoTombstone, attempt
from changes.pipeline.latest import Latest, NoDigest
from changes.pipeline.loaded_writes import Changed, Deleted, Indexed, Outcome, Skipped
from changes.pipeline.timeouts import TooSlow
from changes.utils.immutable import immutable

# What was learnt of some writes before the head was locked.
Ahead = Mapping[Write, Described | BaseException]


@immutable
class ImageWrite:
    """One write, with its record as it was before and after."""

    source: Source
    capture: Capture
    index: int
    write: Write
    row_id: str
    old: Model | images.Unreadable | None
    new: Model | images.Unreadable | None
    # If a signal has described it already, or `describe_ahead`.
    described: Described | None
    # What `describe_ahead` met instead.
    error: BaseException | None
    # It may have been recorded after a later write to the same row.
    is_unsure: bool
    # Whether every record that readers hold has a latest description.
    knows_all: bool

    @property
    def writes(self) -> Sequence[Indexed]:
        return [(self.index, self.write)]

    def is_described(self, last: Latest | None) -> bool:
        if self.write.operation == Operation.INSERT:
            return bool(self.described)
        is_known = last and last.can_be_deleted and last.digest != NoDigest.UNANNOUNCED
        return bool(is_known and (self.described or self.is_deletion))

    def is_dispensable(self, last: Latest | None) -> bool:
        return False

    @property
    def is_deletion(self) -> bool:
        return self.write.operation == Operation.DELETE

    def follow_ups(self, *, was_described: bool, done: int) -> Sequence[str]:
        return [Operation.COMPARE] if self.is_unsure and was_described else ()

    def describe(self, last: Latest | None) -> Outcome:
        is_unannounced = last and last.digest == NoDigest.UNANNOUNCED and not self.error
        if is_unannounced and self.write.operation == Operation.UPDATE and not self.write.described:
            creation = (self.index, self.write._replace(operation=Operation.INSERT))
            return load(self.capture, [creation], {}, self.knows_all)[0].describe(None)
        if self.described:
            return Changed(self.described, self._held_by_readers(last))
        if self.is_deletion and last and last.can_be_deleted:
            return Deleted(last)
        try:
            described = self.describe_images()
        except (Error, TooSlow):
            raise
        except Exception as error:
            # What it read may have gone since. That is no loss if readers never heard of the
            # record, or if a later write says how things stand.
            # A held write failed before its record went, so that is no excuse for it.
            is_owed = self.write.ticket < 0 and not self.source.feed.snapshot
            has_vanished = isinstance(error, ObjectDoesNotExist) or not (is_owed or self._exists())
            is_unknown = self.is_deletion and self.knows_all and not last
            if has_vanished and (is_unknown or self._is_superseded()):
                return self._skipped(last)
            raise
        if self.mixes_states() and self._is_superseded():
            return self._skipped(last)
        return Changed(described, self._held_by_readers(last))

    def describe_images(self) -> Described:
        if self.error:
            raise self.error
        old = self.old if self.is_deletion or self.capture.needs_old else None
        return answers.describe_write(self.source, self.write, _sound(old), _sound(self.new))

    def mixes_states(self) -> bool:
        """Whether a field was read from the stored row, which an old scope must not see."""
        return bool(self.capture.left_out and self.source.feed.scopes) and any(
            isinstance(record, Model) and images.was_completed(self.capture, record)
            for record in (self.old, self.new)
        )

    def _skipped(self, last: Latest | None) -> Skipped:
        return Skipped(is_creation=self.write.operation == Operation.INSERT and not last)

    def _held_by_readers(self, last: Latest | None) -> Latest | None:
        """The latest description or, where none was kept, one made from the old image."""
        if last and last.can_be_deleted:
            return last
        source, old = self.source, self.old
        can_move = source.feed.scopes or source.key != "pk"
        if self.write.operation != Operation.UPDATE or not can_move:
            return last
        if old is None and not (last or self.knows_all or source.append_only):
            raise decisions.Undeletable("It was updated before migrate had described it.")

        def describe_old() -> Latest | None:
            if not isinstance(old, Model):
                return last
            found = last or decisions.following(None, answers.describe(source, old, "created"))
            tombstone = answers.tombstone_of(source, old)
            is_mixed = images.was_completed(self.capture, old)
            return found and found._replace(tombstone=NoTombstone.FAILED if is_mixed else tombstone)

        return attempt(describe_old, last)

    def _exists(self) -> bool:
        key = keys.parse(self.source.model, self.row_id)
        return not key or keys.having(self.source.records(), [key]).exists()

    def _is_superseded(self) -> bool:
        row_key = self.write.row_key
        pending = outbox.pending_states(self.source, [row_key], self.capture.schema_hash)
        return any(id > self.write.id for id in pending[row_key])


def can_load(capture: Capture, write: Write) -> bool:
    """`capture` is that of the source's own table."""
    is_readable = write.schema_hash == capture.schema_hash or bool(write.described)
    return capture.is_whole and not write.link and is_readable


def load(
    capture: Capture, writes: Sequence[Indexed], ahead: Ahead, knows_all: bool
) -> list[ImageWrite]:
    source = capture.source
    early = {
        n: ahead.get(w) or Described.loads(w.described) for n, w in writes if ahead or w.described
    }
    described = {n: it for n, it in early.items() if isinstance(it, Described)}
    errors = {n: it for n, it in early.items() if isinstance(it, BaseException)}
    readable = [(n, write) for n, write in writes if write.schema_hash == capture.schema_hash]
    olds = _records(capture, {n: write.old_image for n, write in readable})
    news = _records(capture, {n: write.new_image for n, write in readable if n not in described})
    befores = [it for n, it in olds.items() if n in news and source.takes_previous]
    # The new ones last, since a prefetched child points back to the last record with its key.
    sound = [record for record in (*befores, *news.values()) if isinstance(record, Model)]
    stored.fetch_relations(source, sound)

    def row_id(index: int, write: Write) -> str:
        if index in described:
            return described[index].row_id
        if isinstance(record := news.get(index, olds.get(index)), Model):
            return keys.row_id_of(source.model, record)
        key = keys.parse(source.model, write.row_key)
        return keys.row_id(source.model, key) if key else write.row_key

    ids = {index: row_id(index, write) for index, write in writes}
    # One statement that deletes a key and writes it again may be recorded in either order.
    revived = keys.stored(source, [ids[n] for n, w in writes if w.operation == Operation.DELETE])
    return [
        ImageWrite(
            source,
            capture,
            n,
            write,
            ids[n],
            olds.get(n),
            news.get(n),
            described.get(n),
            errors.get(n),
            is_unsure=write.unsure or ids[n] in revived,
            knows_all=knows_all,
        )
        for n, write in writes
    ]


def _records(
    capture: Capture, texts: Mapping[int, images.Image]
) -> dict[int, Model | images.Unreadable]:
    present = {index: text for index, text in texts.items() if text}
    return dict(zip(present, images.records(capture, list(present.values())), strict=True))


def _sound(record: Model | images.Unreadable | None) -> Model | None:
    if isinstance(record, images.Unreadable):
        raise record
    return record
