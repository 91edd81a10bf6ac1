"""Reading records from their tables, as baselines and repairs do."""

import pytest

from changes.capture import outbox
from changes.feeds import Change
from changes.log import repairs
from changes.models import HeldRecord
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader
from tests.shop.models import Book, Customer, Invoice, Page, Product
from tests.support.api import sqlite_only

pytestmark = pytest.mark.django_db


@sqlite_only
def test_an_unreadable_related_value_holds_only_its_record(declare):
    for name in "abc":
        Invoice.objects.create(customer=Customer.objects.create(name=name), memo=name)
    run("UPDATE shop_customer SET name = CAST(x'ff' AS text) WHERE name = 'a'")
    options = {"select_related": ["customer"], "key": "customer__name"}
    feed = declare(Invoice, describing.fields("memo"), **options)
    assert Reader(feed).told("memo") == [("created", "b"), ("created", "c")]
    assert HeldRecord.objects.count() == 1


@sqlite_only
def test_a_request_keeps_a_key_that_has_a_nul(declare):
    reader = Reader(declare(Page, describing.fields()))
    Page.objects.create(url="a\0b"), Page.objects.create(url="a"), reader.skip()
    outbox.request(reader.feed.sources[0], [outbox.Request("update", "a\0b")])
    assert [id for _, id in reader.told("id")] == ["a\0b"]


def test_a_repair_reads_related_rows_from_the_primary(declare, settings):
    class ToReplica:
        def db_for_read(self, model, **hints):
            asked.append(model)

    def describe(product, change):
        return Change(change, {"id": product.pk, "author": product.book.author})

    asked = []
    Book.objects.create(author="z")
    feed = declare(Product, describe, select_related=["book"])
    settings.DATABASE_ROUTERS = [ToReplica()]
    repairs.repair(feed.sources[0])
    assert Book not in asked


@sqlite_only
@pytest.mark.parametrize("url", ["a\0b", "a\1\2", "\1\3\0\1"])
def test_a_key_with_a_control_character_finds_its_latest_description(declare, url):
    feed = declare(Page, describing.fields(), snapshot=True)
    Page.objects.create(url=url), Page.objects.create(url="a")
    reader = Reader(feed).skip()
    outbox.request(feed.sources[0], [outbox.Request("compare", url)])
    assert reader.news() == []
