"""Stores what describe functions were seen to read, and says what a declaration could add."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from django.dispatch import Signal

from changes.backends import backend
from changes.capture import noticed, relations
from changes.capture.noticed import FOLLOWED, WAITING, Kind, Read
from changes.capture.tables import field_named, model_named, unwatched_fields
from changes.feeds import Feed, Source
from changes.log import heads
from changes.models import Head
from changes.pipeline import deploys

# How long storing them waits for the head.
TIMEOUT = 2.0

# Sent with a `feed` whose new reads have been stored, so that their triggers get installed.
reads_stored = Signal()


def save(feed: Feed) -> bool:
    """Store what this process has noticed. Returns whether it had anything."""
    if not noticed.has_unsaved(feed):
        return False
    new = {source: set(noticed.unsaved[source]) for source in feed.sources}
    with backend.transactions.short(TIMEOUT):
        if not heads.lock(feed):
            return False
        stored = stored_reads(feed)
        for source, reads in new.items():
            if reads:
                states = dict.fromkeys(sorted(map(str, reads)), WAITING)
                stored[source.name] = states | stored.get(source.name, {})
        store(feed, stored)
    for source, reads in new.items():
        noticed.unsaved[source] -= reads
    return True


def save_and_follow(feed: Feed) -> None:
    if save(feed):
        reads_stored.send(None, feed=feed)


def stored_reads(feed: Feed) -> noticed.Stored:
    return Head.objects.values_list("reads", flat=True).get(feed=feed.name) or {}


def store(feed: Feed, stored: noticed.Stored) -> None:
    """The caller has locked the head."""
    Head.objects.filter(feed=feed.name).update(reads=stored)
    noticed.load()


def drop_outdated(head: Head, feed: Feed) -> None:
    """Drop the reads that are declared now, or gone, and the tables that other code has queried.

    `migrate` calls it under the head's lock, before it puts its own code in charge.
    """
    before, after = head.reads or {}, {}
    is_other_code = not deploys.is_in_charge(feed, head.code)
    for source in feed.sources:
        states = noticed.Noticed.of(before.get(source.name, {})).states
        if is_other_code:
            states = {it: state for it, state in states.items() if it.kind != Kind.TABLE}
        if kept := {str(it): state for it, state in states.items() if _applies(source, it)}:
            after[source.name] = kept
    if after != before:
        store(feed, after)


def _applies(source: Source, read: Read) -> bool:
    if read.kind == Kind.TABLE:
        return model_named(read.name) is not None
    if read.kind == Kind.COLUMN:
        left_out = unwatched_fields(source, frozenset())
        return source.feed.snapshot and field_named(read.name) in left_out
    is_path = relations.canonical(source.model, read.name) is not None
    if read.kind == Kind.PREFETCH:
        return is_path and source.feed.snapshot
    return is_path and not relations.is_listed(source, read.name)


class Advice(NamedTuple):
    source: str
    text: str
    # Whether readers may have outdated records because of it.
    is_warning: bool = False


def advice(feed: Feed) -> Iterator[Advice]:
    """Call `noticed.load` first."""
    for source in feed.sources if feed.snapshot else ():
        states = {it: to for it, to in noticed.of(source).states.items() if _applies(source, it)}
        if line := _line_to_add(source, list(states)):
            yield Advice(source.name, f"Its function reads more than it declares. Add {line}")
        if tables := sorted(it.name for it in states if it.kind == Kind.TABLE):
            text = f"Its function queries {', '.join(tables)}, so a write there starts an audit."
            yield Advice(source.name, text)
        by_error = defaultdict[str, list[str]](list)
        for read, state in sorted(states.items()):
            if state != FOLLOWED and read.kind != Kind.PREFETCH:
                by_error[state or "upkeep or migrate will install it."].append(read.name)
        for error, names in by_error.items():
            text = f"Only audits find changes to {', '.join(names)}, for want of a trigger: {error}"
            yield Advice(source.name, text, is_warning=True)


def _line_to_add(source: Source, reads: list[Read]) -> str:
    model, listed = source.model, source.fields or ()
    # The paths that `fields` narrows, each with the model that it leads to.
    ends = {it: relations.end_of(model, it) for it in (name.rpartition("__")[0] for name in listed)}
    ends |= {"": model} if source.own_fields is not None else {}
    fields = [
        relations.extend(path, field.name)
        for field in (field_named(it.name) for it in reads if it.kind == Kind.COLUMN)
        for path, end in ends.items()
        if end and issubclass(end, field.model)
    ]
    paths = relations.longest([it.name for it in reads if it.kind == Kind.RELATION])
    options = {"related": paths, "fields": sorted(fields)}
    return ", ".join(
        f"{name}={json.dumps(values, ensure_ascii=False)}"
        for name, values in options.items()
        if values
    )
