"""Reads a page of notes or reports from one range of an index, however deep the page is."""

from collections.abc import Sequence
from typing import Any

from django.db import connection
from django.db.models import Expression, F, Field, Func, Lookup, Q, QuerySet
from django.db.models.lookups import GreaterThanOrEqual, LessThanOrEqual

from changes.utils import sql
from changes.utils.chunks import chunks
from notes.models import Note, Report

# SQLite's limit on the parts of a union.
MOST_UNITED = 500


class LeadingColumn(Lookup):
    """Equality on an index's first column, for a query that is also ordered by that column.

    Given `=` and a common value, PostgreSQL drops the column from the order and may scan the
    whole table by date, expecting to meet the value soon. Given an array, it keeps the column.
    """

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        value, value_params = self.process_rhs(compiler, connection)
        if connection.vendor == "postgresql":
            value = f"ANY (ARRAY[{value}])"
        return f"{column} = {value}", (*params, *value_params)


class EachKey(Expression):
    """Stands for a primary key in a query that `for_each` runs."""

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        return "%s", [EachKey]


def for_each(keys: Sequence[int], *queries: QuerySet[Any, Any]) -> list[Any]:
    """The raw rows that `values_list` queries give for each key, in no certain order.

    They are built once and sent together, since building takes longer than running them.
    """
    built, rows = [it.query.sql_with_params() for it in queries], []
    for chunk in chunks([(key, *it) for key in keys for it in built], MOST_UNITED):
        whole = " UNION ALL ".join(f"SELECT * FROM ({part}) AS part" for _, part, _ in chunk)
        params = [key if it is EachKey else it for key, _, own in chunk for it in own]
        rows += sql.run(whole, params)
    return rows


def notes(
    among: QuerySet[Note],
    most: int,
    *,
    matching: Sequence[tuple[str, int | str | EachKey]] = (),
    after: Note | None = None,
    newest_first: bool = True,
) -> QuerySet[Note]:
    """The first `most` published notes that follow `after`.

    With `matching`, only those that have one of its (field, value) pairs. Each pair is read from
    its own index, so no thread or topic is sorted whole.
    """
    sign = "-" if newest_first else ""
    order = (f"{sign}created_at", f"{sign}pk")
    published = among.filter(is_withdrawn=False)
    lists = [
        published.filter(LeadingColumn(F(field), value)).order_by(sign + field, *order)
        for field, value in matching
    ] or [published.order_by(*order)]
    beyond = _beyond(after, newest_first) if after else [Q()]
    ranges = [each.filter(part)[:most] for each in lists for part in beyond]
    if len(ranges) == 1:
        return ranges[0]
    # One statement, so that a withdrawal meanwhile cannot make the page look like the last.
    # SQLite allows no LIMIT on a part of a union, only within it.
    first, *rest = (Note.objects.filter(pk__in=it.values("pk")).values("pk") for it in ranges)
    return among.filter(pk__in=first.union(*rest, all=True)).order_by(*order)[:most]


def _beyond(note: Note, newest_first: bool) -> list[Q]:
    """The ranges that follow a note. An import can give any number of notes the same time."""
    if connection.vendor == "postgresql":
        # Inclusive, since the planner estimates by the time alone and must count equal times.
        compare, step = (LessThanOrEqual, -1) if newest_first else (GreaterThanOrEqual, 1)
        return [Q(compare(_row("created_at", "pk"), _row(note.created_at, note.pk + step)))]
    # SQLite would seek by the time alone in such a comparison of rows.
    past = "lt" if newest_first else "gt"
    return [
        Q((f"pk__{past}", note.pk), created_at=note.created_at),
        Q((f"created_at__{past}", note.created_at)),
    ]


def _row(*columns: object) -> Func:
    return Func(*columns, function="ROW", output_field=Field())


def reports(note: int | EachKey, most: int, after: Report | None = None) -> QuerySet[Report]:
    """The first `most` of a note's reports that follow `after` and are not erased."""
    found = Report.objects.filter(LeadingColumn(F("note"), note), is_erased=False)
    return (found.filter(pk__gt=after.pk) if after else found).order_by("note", "pk")[:most]
