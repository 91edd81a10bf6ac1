"""Odd numbers arrive exactly, and large records make short pages."""

import json
import math
from dataclasses import dataclass

import pytest
from django.db import connection
from django.db.models import Value
from django.db.models.functions import Concat
from django.test.utils import CaptureQueriesContext

from changes.client import exact_json
from changes.feeds import Change
from changes.log import cursors, numbering, reading
from changes.models import Description, Event, SnapshotEntry
from changes.pipeline import batches
from changes.utils.json import to_exact_json
from tests.changes.reading import Reader, verify
from tests.shop.models import Tag

pytestmark = pytest.mark.django_db(transaction=True)


@dataclass
class Point:
    x: float


def test_odd_numbers_arrive_exactly_also_in_a_deletion(declare):
    odd = [2**64 + 1, -(2**63) - 1, math.nan, (math.inf,), {"a": -math.inf}, Point(math.nan), None]
    told = [*odd[:2], "NaN", ["Infinity"], {"a": "-Infinity"}, {"x": "NaN"}, None]
    feed = declare(Tag, lambda tag, change: Change(change, {"id": 1, "odd": odd}), exact=True)
    tag, reader = Tag.objects.create(), Reader(feed)
    assert (reader.told("odd"), verify()) == ([("created", told)], [])
    tag.delete()
    assert reader.told("odd") == [("deleted", told)]


@pytest.mark.parametrize("odd", [math.nan, (math.nan,), {"a": [math.nan]}, Point(math.nan)])
def test_a_nan_is_told_from_a_none_without_a_large_number_beside_it(odd):
    text = to_exact_json({"none": None, "odd": odd})
    assert (text.count(b"null"), text.count(b'"NaN"')) == (1, 1)


@pytest.mark.parametrize("count", [1, 50])
@pytest.mark.parametrize("odd", ["", "\x1f"])
def test_short_and_long_batches_store_the_same(declare, monkeypatch, count, odd):
    monkeypatch.setattr(batches, "PART", 7)

    def describe(tag, change):
        text = f"{tag.name}{odd} None \t\n\\N\\. é'\""
        return Change(change, {"id": tag.pk, "text": text}, {"s": text}, {"name": [tag.name]})

    feed = declare(Tag, describe, scopes=["name"], snapshot=True, exact=True)
    reader = Reader(feed)
    Tag.objects.bulk_create(Tag(name=n) for n in range(count))
    reader.skip(), Tag.objects.update(name=Concat("name", Value("x")))
    expected = {tag.pk: describe(tag, "").data for tag in Tag.objects.all()}
    assert (reader.skip().copy, verify()) == (expected, [])
    updates = Event.objects.filter(feed=feed.name, type="updated")
    assert {it.subject for it in updates} == {it["text"] for it in expected.values()}
    assert SnapshotEntry.objects.filter(feed=feed.name).count() == count
    Tag.objects.all().delete()
    assert reader.skip().copy == {}
    assert not any(it.objects.filter(feed=feed.name) for it in (Description, SnapshotEntry))


def test_a_whole_number_may_have_any_length():
    assert exact_json.loads(to_exact_json([10**5000 + 1]).decode()) == [10**5000 + 1]


@pytest.mark.parametrize("start", [None, cursors.SNAPSHOT], ids=["log", "snapshot"])
@pytest.mark.parametrize("scoped", [False, True])
def test_a_page_ends_early_at_2_mb_with_at_least_one_event(declare, start, scoped):
    def describe(tag, change):
        return Change(change, {"id": tag.pk, "text": "é" * int(tag.name)}, scopes={"all": [1]})

    sizes = [10, 400_000, 400_000, 10, 400_000, 1_500_000, 10, 10]
    feed = declare(Tag, describe, snapshot=True, scopes=["all"])
    made = Tag.objects.bulk_create(Tag(name=size) for size in sizes)
    numbering.number_all(feed)
    cursor, pages, key = start, [], feed.scope_key("all", 1) if scoped else None
    while not pages or page.has_more:  # noqa: F821
        with CaptureQueriesContext(connection) as queries:
            page = reading.read(feed, cursor, scope_key=key, limit=500)
        pages.append([json.loads(text)["data"]["id"] for _, text in page.events])
        cursor = page.cursor
    ids = [tag.pk for tag in made]
    assert (pages, len(queries)) == ([ids[:4], ids[4:5], ids[5:6], ids[6:]], 1)
