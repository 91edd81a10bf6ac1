"""Compares a mirror's copy with its feed, and the feed with the tables."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from typing import NamedTuple
from uuid import UUID

from changes import client
from changes.backends import backend
from changes.errors import Refusal
from changes.feeds import Feed, Source, registry
from changes.log import noticing, numbering, repairs, rewrites, verification
from changes.log.repairs import Fault, Finding
from changes.models import Head, HeldRecord
from changes.pipeline import deploys, latest
from changes.subscriptions import actions, check_results
from changes.subscriptions.check_results import Result
from changes.subscriptions.declarations import MIRROR, declared
from changes.subscriptions.mirrors import LogPages
from changes.subscriptions.models import BaseSubscription
from changes.utils.attempts import attempt
from changes.utils.chunks import Advance

MOST_NAMED = 1000


class Stale(NamedTuple):
    """A record that the feed itself has wrong."""

    type: str
    id: str
    # "outdated", or "undescribed" if the function fails for it.
    problem: str


def check_possible(row: BaseSubscription, *, repair: bool) -> None:
    """Raises a Refusal that says why it cannot be checked, or repaired."""
    if row.kind != MIRROR:
        raise Refusal(f"{row} is a {row.kind}. Only a mirror has a copy to check.")
    actions.check_runnable(row)
    if repair:
        actions.check_not_a_copy(row)


def check(row: BaseSubscription, *, repair: bool, advance: Advance = lambda count: None) -> Result:
    """Store the result or the error too. This needs no lease, so the mirror may be running."""
    check_possible(row, repair=repair)
    stored = check_results.Attempt(row, repair=repair)
    try:
        result = _compare(row, repair, advance)
    except Exception as error:
        stored.fail(error)
        if isinstance(error, client.ClientError):
            raise Refusal(str(error)) from None
        raise
    stored.succeed(result)
    return result


def _compare(row: BaseSubscription, repair: bool, advance: Advance) -> Result:
    feed, pages, problems = registry[row.feed], LogPages(row), Counter[str]()
    it, differing = declared[row.pk], list[list[str]]()

    def note(difference: client.Difference | Stale) -> None:
        if len(differing) < MOST_NAMED:
            differing.append(list(difference))

    sources = list(filter(rewrites.has_table, it.sources))
    for record in _stale_records(feed, sources, pages.reader.query.scope_key, advance):
        note(record)
        problems[record.problem] += 1
    noticing.save_and_follow(feed)
    if repair and problems:
        for source in sources:
            repairs.repair(source, advance)
    destination = it.prepared(is_new=True)
    # A project's own instance is shared with this process's worker.
    with it.lock if destination is it.target else nullcontext(), closing(destination):
        mirror = client.Mirror(pages, destination)
        report = client.compare(mirror, repair=repair, on_difference=note)
        if repair and problems:
            mirror.catch_up()
    report = replace(report, differences=report.differences + problems.total())
    return Result(**asdict(report), undescribed=problems["undescribed"], differing=differing)


def _stale_records(
    feed: Feed, sources: list[Source], scope_key: str | None, advance: Advance
) -> Iterator[Stale]:
    """Of the whole feed, or those that are in a scope or should be."""
    if reason := deploys.why_outdated(Head.objects.get(feed=feed.name), feed):
        raise Refusal(f"This code cannot check the records of {feed.name}. {reason}")
    numbering.try_number(feed)
    with backend.transactions.snapshot():
        for source in sources:
            held = HeldRecord.objects.filter(feed=feed.name, source=source.name)
            for row_id in held.values_list("row_id", flat=True).iterator():
                yield Stale(source.name, row_id, "undescribed")
            for it in verification.wrong_records(source, advance):
                if it.fault is Fault.UNDESCRIBABLE:
                    yield Stale(source.name, it.record_id or it.row_id, "undescribed")
                elif not scope_key or UUID(scope_key).hex in _scope_keys(source, it):
                    yield Stale(source.name, it.record_id or it.row_id, "outdated")


def _scope_keys(source: Source, it: Finding) -> list[str]:
    """Those that the record has for readers, and those that it should have."""
    known = latest.load(source, [it.row_id]).values()
    wanted = attempt(lambda: source.feed.scope_keys(it.state) if it.state else "", "")
    return " ".join([wanted, *(last.scope_keys for last in known)]).split()
