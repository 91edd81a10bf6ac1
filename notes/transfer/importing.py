"""Checks a whole file, then stores it in short transactions that can be repeated."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from django.db import IntegrityError, connection, connections, transaction

from changes.backends import backend
from changes.errors import Refusal
from changes.log.numbering import number_all
from changes.utils.among import among
from changes.utils.chunks import Advance
from notes.feeds import feed
from notes.models import Note, Report
from notes.transfer import lines, storing
from notes.transfer.lines import bad_line
from notes.transfer.spool import Spool


def check(file: io.BufferedReader, spool: Spool, advance: Advance) -> int:
    """Returns how many records the file has."""
    count = 0
    for number, type, line in lines.read(file):
        spool.add(number, type, line)
        count += 1
        if number % 1000 == 0:
            advance(1000)
    _check_stored(spool, "note", Note, ("uid", "origin"))
    _check_stored(spool, "report", Report, ("uid",))
    for chunk in spool.reports_on_other_notes():
        notes = storing.notes_by_reference([origin or id for _, id, origin in chunk])
        for number, id, origin in chunk:
            if (origin or id) not in notes:
                raise bad_line(
                    number, f"Its note {origin or id!r} is neither here nor in the file."
                )
    return count


def store(spool: Spool, advance: Advance) -> Counter[str]:
    """How many records of each type were new."""
    try:
        return _store(spool, advance)
    except IntegrityError:
        raise Refusal("Another import stored some of these records. Run this one again.") from None


def _store(spool: Spool, advance: Advance) -> Counter[str]:
    added: Counter[str] = Counter()
    backend.transactions.expect_bulk_work()
    with _numbering() as number:
        for entries in spool.entries():
            withdrawals = [entry.bare_withdrawal() for entry in entries if entry.withdrawal]
            # A withdrawn note is stored without text, so its withdrawal cannot wait.
            with transaction.atomic():
                added["notes"] += storing.store_notes(spool, entries)
                for reports in spool.reports([line["origin"] for line in withdrawals]):
                    added["reports"] += storing.store_reports(spool, reports, erased=True)
                added["withdrawals"] += storing.store_withdrawals(withdrawals)
            number()
            advance(len(entries))
        for reports in spool.reports():
            with transaction.atomic():
                added["reports"] += storing.store_reports(spool, reports)
            number()
            advance(len(reports))
        for uids in spool.unnamed():
            storing.erase_labels(uids)
    return added


@contextmanager
def _numbering() -> Iterator[Callable[[], None]]:
    """Gives a function to call after each commit. By the end, all has been numbered.

    On PostgreSQL a second connection numbers one chunk while the next is stored, so that Python
    and the database need not wait for each other.
    """
    if connection.vendor != "postgresql" or connection.in_atomic_block:
        yield lambda: number_all(feed)
        return
    under_way: list[Future[None]] = []

    def number() -> None:
        if under_way:
            under_way.pop().result()
        under_way.append(thread.submit(number_all, feed))

    with ThreadPoolExecutor(1, "numbering") as thread:
        try:
            yield number
            if under_way:
                under_way.pop().result()
        finally:
            thread.submit(connections.close_all)


def _check_stored(
    spool: Spool, table: str, model: type[Note | Report], unique: tuple[str, ...]
) -> None:
    """Skipping a line that differs from the record under its id would lose it silently."""
    erased, *said = (
        ("is_withdrawn", "body") if model is Note else ("is_erased", "outcome", "evidence")
    )
    stored = model.objects.values_list("uid", "origin", "revision", erased, *said)
    for chunk in spool.identities(table):
        for index, field in enumerate(unique):
            given = {identity[index]: (number, identity) for number, *identity in chunk}
            for here in stored.filter(among(field, given)):
                number, identity = given[here[index]]
                line = None if here[3] else spool.line(table, identity[0])
                differs = (
                    line
                    and not line.get("feed_erased")
                    and here[4:] != tuple(line.get(name) or "" for name in said)
                )
                if list(here[:3]) != identity or differs:
                    problem = "A different {} is stored as id {!r}, origin {!r}, revision {!r}."
                    raise bad_line(number, problem.format(table, *here[:3]))
