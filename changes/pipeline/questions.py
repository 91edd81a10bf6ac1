"""The describe stage: chooses what to ask the project's function about a write, and asks it."""

from dataclasses import replace

from django.core.exceptions import ObjectDoesNotExist
from django.db import Error
from django.db.models import Model

from changes.capture import images, keys
from changes.capture.outbox import CHANGES, Operation
from changes.capture.tables import captures
from changes.feeds import Source
from changes.models import RecordState
from changes.pipeline import answers, published, visibility
from changes.pipeline.answers import Answers
from changes.pipeline.decisions import NoAnswer, Undeletable, following
from changes.pipeline.later_writes import LaterWrites
from changes.pipeline.latest import Latest
from changes.pipeline.loaded_writes import LoadedWrite
from changes.pipeline.observation import Call
from changes.pipeline.tombstones import FAILED_TOMBSTONE
from changes.utils.attempts import attempt

# What a function may raise when an old row does not fit related rows that have changed since.
MISMATCHES = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def describe(
    write: LoadedWrite, last: Latest | None, later: LaterWrites
) -> tuple[Latest | None, Answers | NoAnswer]:
    """What readers hold of the record, and the function's answers. Raises what that raises."""
    if write.is_superseded:
        return last, NoAnswer.SUPERSEDED
    if not (given := write.answers):
        if not _has_question(write, last):
            return last, NoAnswer.NOT_NEEDED
        try:
            with Call(write.source, write.record, write.previous):
                given = _ask(write, last)
        except Error:
            raise
        except Exception as error:
            if write.is_image and _is_excused(write, last, error, later):
                return last, NoAnswer.SUPERSEDED
            raise
        is_kept = (
            write.is_image and given.change != "deleted" and not write.source.is_self_contained
        )
        if is_kept and visibility.is_in_doubt(write, given, later):
            if later.has_own(write):
                return last, NoAnswer.SUPERSEDED
            # The row is as it is stored, so only the row before it must be left out.
            given = _ask(replace(write, previous=None), last)
    if given.error:
        raise given.error
    return _from_old_image(write, last) if _needs_old_image(write, last) else last, given


def calls_function(write: LoadedWrite, last: Latest | None) -> bool:
    """False if `describe` is sure to run neither the function nor a query."""
    if write.is_superseded:
        return False
    return _needs_old_image(write, last) if write.answers else _has_question(write, last)


def change_of(source: Source, operation: str, old: Model | None, new: Model) -> str:
    """For a write with images. A record whose key has changed is a new one to readers."""
    has_moved = old is not None and source.record_id(old) != source.record_id(new)
    return "created" if has_moved else CHANGES[operation]


def _has_question(write: LoadedWrite, last: Latest | None) -> bool:
    if write.record is None:
        return False
    if write.operation == Operation.DELETE:
        # Readers hold no published record that lacks a latest description.
        return not last.can_be_deleted if last else not write.source.publication
    if write.is_own:
        return True
    if last and last.is_forgotten:
        return last.state == RecordState.FORGOTTEN
    if write.source.append_only:
        return write.operation == Operation.BASELINE
    # A fill that was held has left a description which says nothing yet.
    return write.operation != Operation.FILL or not last or last.state == RecordState.UNANNOUNCED


def _ask(write: LoadedWrite, last: Latest | None) -> Answers:
    source, record, at = write.source, _sound(write.record), write.write.time
    assert record is not None, "There is no question without a record."
    if source.publication and write.operation != Operation.DELETE:
        return published.ask(source, record, last, at)
    # The old row may have been copied only to show which scopes the record has left.
    previous = _sound(write.previous) if source.takes_previous or source.key != "pk" else None
    if write.operation == Operation.DELETE:
        change = "deleted"
    elif write.operation not in CHANGES or (last and _awaits_creation(write, last)):
        change = "created"
    elif write.is_image:
        change = change_of(source, write.operation, previous, record)
    elif last:
        change = "updated" if last.record_id == answers.record_id_of(source, record) else "created"
    else:
        change = "created" if write.knows_all else CHANGES[write.operation]

    if change == "updated":
        return answers.ask(source, record, change, record if previous is None else previous, at)
    given = answers.ask(source, record, change, None, at)
    if write.operation == Operation.COMPARE and last and not _awaits_creation(write, last):
        is_changed = last.record_id == given.record_id and last.digest != given.digest
        return answers.as_update(source, record, given, at) if is_changed else given
    return given


def _awaits_creation(write: LoadedWrite, last: Latest) -> bool:
    if last.digest:
        return False
    return last.state == RecordState.UNANNOUNCED or (last.is_forgotten and not write.is_own)


def _is_excused(
    write: LoadedWrite, last: Latest | None, error: Exception, later: LaterWrites
) -> bool:
    """Whether the function may have failed on rows that have changed since, at no loss to readers.

    Nothing is lost if they never heard of the record, or if a later write says how it stands.
    """
    # A held write failed before its row was deleted, so the deletion did not cause the failure.
    failed_earlier = write.write.held_by and not write.source.feed.snapshot
    may_be_torn = isinstance(error, ObjectDoesNotExist) or (
        isinstance(error, MISMATCHES) and write.source.related and later.has_related(write)
    )
    if not may_be_torn and (failed_earlier or _is_stored(write)):
        return False
    is_unknown = write.operation == Operation.DELETE and write.knows_all and not last
    return is_unknown or later.has_own(write)


def _is_stored(write: LoadedWrite) -> bool:
    key = keys.parse(write.source.model, write.row_id)
    return not key or keys.having(write.source.records(), [key]).exists()


def _needs_old_image(write: LoadedWrite, last: Latest | None) -> bool:
    """Whether the record may leave a key or scope, and no latest description has its deletion."""
    if (last and last.can_be_deleted) or not (
        write.is_image and write.operation == Operation.UPDATE
    ):
        return False
    source = write.source
    return not source.publication and (bool(source.feed.scopes) or source.key != "pk")


def _from_old_image(write: LoadedWrite, last: Latest | None) -> Latest | None:
    source, old = write.source, write.previous
    if old is None and not (last or write.knows_all or source.append_only):
        raise Undeletable("It was updated before migrate had described it.")
    if not isinstance(old, Model):
        return last

    def describe_old() -> Latest | None:
        found = last or following(None, answers.ask(source, old, "created"))
        tombstone = answers.tombstone_of(source, old)
        is_mixed = images.was_completed(captures(source)[""], old)
        return found and found._replace(tombstone=FAILED_TOMBSTONE if is_mixed else tombstone)

    return attempt(describe_old, last)


def _sound(record: Model | images.Unreadable | None) -> Model | None:
    if isinstance(record, images.Unreadable):
        raise record
    return record
