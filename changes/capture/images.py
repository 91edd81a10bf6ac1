"""Decodes the rows that triggers copied into the values that a query would have given."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from django.db import DEFAULT_DB_ALIAS, DataError, connections, transaction
from django.db.models import Model

from changes.backends import backend
from changes.capture.tables import Capture
from changes.utils.rows import bare_instance

if TYPE_CHECKING:
    from changes.backends.base import ImageReader

Image = str | bytes
# A row's values, or why one of them could not be converted.
Values = list[Any] | Exception


class Unreadable(Exception):
    """The row holds a value that Django cannot read. Trying again will not help."""


def read(capture: Capture, images: Sequence[Image], fields: Sequence[Any] = ()) -> list[Values]:
    """Decode each image's values for `fields`, or for all the fields that the capture copies."""
    if not images:
        return []
    reader = _reader(capture, tuple(fields))
    try:
        with transaction.atomic() if reader.needs_savepoint else nullcontext():
            return read_or_fail(capture, images, fields)
    except DataError as error:
        # The error may have broken the transaction. Use a savepoint when the batch is tried again.
        reader.needs_savepoint = True
        return [read(capture, [one], fields)[0] for one in images] if images[1:] else [error]


def read_or_fail(
    capture: Capture, images: Sequence[Image], fields: Sequence[Any] = ()
) -> list[Values]:
    """Like `read`, but raises if the database cannot read an image, so that the write fails."""
    database, found = connections[DEFAULT_DB_ALIAS], list[Values]()
    reader = _reader(capture, tuple(fields))
    for row in reader.fetch(images):
        try:
            found.append(reader.columns.convert(reader.values(row), database))
        except Exception as error:
            found.append(error)
    return found


def records(capture: Capture, images: Sequence[Image]) -> list[Model | Unreadable]:
    found: list[Model | Unreadable] = []
    for values in read(capture, images):
        try:
            found.append(record(capture, values))
        except Exception as error:
            found.append(error if isinstance(error, Unreadable) else Unreadable(error))
    return found


def record(capture: Capture, values: Values) -> Model:
    """Build a model instance from an image's values. Fields that were not copied are deferred."""
    if isinstance(values, Exception):
        raise Unreadable(values)
    if not capture.source.needs_instances:
        return bare_instance(capture.source.model, capture.attnames, values)
    return capture.source.model.from_db(DEFAULT_DB_ALIAS, capture.attnames, values)


def was_completed(capture: Capture, record: Model) -> bool:
    """Whether a deferred field has been read from the stored row, which may be newer."""
    return not vars(record).keys().isdisjoint(capture.left_out)


@cache
def _reader(capture: Capture, fields: tuple[Any, ...]) -> "ImageReader":
    return backend.images.reader(capture, fields)
