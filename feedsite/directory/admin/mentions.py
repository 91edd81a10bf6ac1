"""Turns the ids in a refusal or a history into links."""

import re
from collections.abc import Iterator

from django.http import HttpRequest

from changes.admin.markup import Link
from feedsite.directory.actions.records import BY_PREFIX, find_all
from feedsite.directory.models import Record

ID = re.compile(rf"\b(?:{'|'.join(BY_PREFIX)})_[0-9a-z]{{26}}\b")


class Mentioning(str):
    """Text that may hold the ids of directory records."""


def named(text: str) -> str:
    """With each organization's name before its id, for where no link can be."""
    records = find_all(ID.findall(text))
    return ID.sub(lambda match: str(records.get(match[0], match[0])), text)


def split(request: HttpRequest, text: Mentioning) -> Iterator[str | Link]:
    """The text, in order, with a link for each record. An organization's has its name."""
    # A history names the same few records in row after row.
    known: dict[str, Record] = vars(request).setdefault("mentioned_records", {})
    known |= find_all(set(ID.findall(text)) - known.keys())
    end = 0
    for match in ID.finditer(text):
        if (record := known.get(match[0])) and match.start() >= end:
            # A refusal already has "Name (id)".
            name = str(record)
            start = match.start() - name.rindex(record.pk)
            is_named = start >= end and text.startswith(name, start)
            yield text[end : start if is_named else match.start()]
            yield Link(name, type(record), record.pk)
            end = start + len(name) if is_named else match.end()
    yield text[end:]
