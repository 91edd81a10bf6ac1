"""A row that a trigger copied comes back as a query would have given it."""

import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.db.models import Value
from django.db.models.functions import JSONObject
from hypothesis import given
from hypothesis import strategies as st
from psycopg.types.range import Range

from changes.feeds import Change
from changes.utils.sql import run
from tests.changes.reading import Reader, verify
from tests.shop.models import FIELD_TYPES, Specimen, Team
from tests.support.api import postgres_only, sqlite_only

MOMENT = datetime(2026, 3, 29, 1, 2, 3, 456789, UTC)
TEXTS = ["", "é\t\"'\\\r\n🙂%s", '["blob","00"]', "null"]
VALUES = {
    "big": [2**63 - 1, -(2**63)],
    "binary": [b"", b"\x00\xff'"],
    "boolean": [True, False],
    "char": TEXTS,
    "date": [date.min, date.max],
    "datetime": [MOMENT, MOMENT.replace(microsecond=0), datetime(1, 1, 2, tzinfo=UTC)],
    "decimal": [Decimal("12345678901.2345"), Decimal("-0.1"), Decimal(5)],
    "duration": [timedelta(days=-400, microseconds=1), timedelta(0)],
    "email": ["a@example.com"],
    "file": ["folder/name.txt"],
    "path": ["/a/b"],
    "float": [0.1 + 0.2, 1e300, 5e-324, 3.0, float("inf"), float("-inf")],
    "integer": [-(2**31)],
    "address": ["::1", "192.0.2.1"],
    "json": [
        {"b": [1.5, None], "a": 2**70},
        "text",
        5,
        False,
        [],
        Value(None, FIELD_TYPES["json"]()),
    ],
    "positive": [0],
    "positive_big": [2**62],
    "positive_small": [7],
    "slug": ["a-b"],
    "small": [-5],
    "text": [*TEXTS, JSONObject(a=Value(1))],
    "time": [time(23, 59, 59, 999999), time(0)],
    "url": ["https://example.com/?a=1"],
    "uuid": [uuid.UUID(int=1), uuid.UUID("12345678901234567890123456789012")],
    "shouted": ["quiet"],
    "array": [[["a", None], ["{", '"']], []],
    "jsons": [[[1, 2], [3]], [{"a": None}]],
    "span": [Range(MOMENT, None), Range(empty=True)],
    "numbers": [Range(Decimal("1.50"), Decimal(2), "(]")],
    "words": ["a:1 cat:2"],
}


def columns(record):
    values = [getattr(record, field.attname) for field in Specimen._meta.concrete_fields]
    return [(type(value), repr(value)) for value in values]


@pytest.fixture
def described(declare):
    """The columns of the record that the function was last given, after numbering."""
    seen = []

    def describe(record, change):
        seen.append(columns(record))
        return Change(change, {"id": record.pk})

    reader = Reader(declare(Specimen, describe))
    return lambda: reader.news() and seen[-1]


def test_each_field_type_comes_out_equal_to_a_fresh_read(described):
    Specimen.objects.create(team=Team.objects.create())
    assert described() == columns(Specimen.objects.get())
    for name in [name for name in FIELD_TYPES if name != "team" and "wide" not in name]:
        for value in VALUES[name]:
            Specimen.objects.update(**{name: value})
            assert described() == columns(Specimen.objects.get()), (name, value)


def test_any_float_or_text_comes_out_equal(described):
    Specimen.objects.create()
    storable = st.characters(codec="utf-8", min_codepoint=connection.vendor != "sqlite")

    @given(st.floats(allow_nan=False).filter(bool), st.text(storable), st.binary())
    def check(number, text, data):
        Specimen.objects.update(float=number, text=text, binary=data)
        assert described() == columns(Specimen.objects.get())

    check()


@postgres_only
def test_a_writers_session_settings_do_not_change_the_image(described):
    Specimen.objects.create(float=0.1 + 0.2, duration=timedelta(-1, 5), span=Range(MOMENT, None))
    run("SET extra_float_digits = -5; SET DateStyle = German; SET IntervalStyle = sql_standard")
    run("UPDATE shop_specimen SET small = 1")
    run("RESET extra_float_digits; RESET DateStyle; RESET IntervalStyle")
    assert described() == columns(Specimen.objects.get())


@sqlite_only
@pytest.mark.parametrize("garbage", ["uuid = 'none'", "char = CAST(x'ff' AS text)"])
def test_a_value_that_django_cannot_read_holds_its_record_and_stops_no_repair(declare, garbage):
    feed = declare(Specimen, lambda record, change: Change(change, {"id": record.pk}))
    bad = Specimen.objects.create()
    run(f"UPDATE shop_specimen SET {garbage}")
    good = Specimen.objects.create()
    assert Reader(feed).told("id") == [("created", bad.pk), ("created", good.pk)]
    [problem] = verify("--repair")
    assert f"shop.specimen '{bad.pk}' is held" in problem


@postgres_only
def test_a_time_that_python_cannot_hold_holds_its_record_and_stops_no_repair(declare):
    feed = declare(Specimen, lambda it, change: Change(change, {"id": it.pk}), snapshot=True)
    Specimen.objects.create()
    run("UPDATE shop_specimen SET datetime = 'infinity'")
    [problem] = verify("--repair")
    assert "is held" in problem
    run("UPDATE shop_specimen SET datetime = NULL")
    assert (Reader(feed).told(), verify()) == ([("created",), ("updated",)], [])
