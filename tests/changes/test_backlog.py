"""Backlogs that are worked off, and those that are stuck."""

import pytest
from django.db import OperationalError
from django.db.models import F

from changes.backends import backend
from changes.errors import RetryLater
from changes.feeds import Change
from changes.log import backlog, driver, numbering, reading, verification
from changes.models import Epoch, Event, Head, OutboxRow, ScopeEntry
from tests.changes.reading import Reader, ids, read
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.feeds import orders
from tests.shop.models import Order, Tag
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db(transaction=True)


def many(count):
    return Order.objects.bulk_create(OrderFactory.build_batch(count, customer=CustomerFactory()))


@pytest.mark.parametrize(
    ("module", "bound", "value"),
    [(numbering, "BATCH", 2), (driver, "SECONDS", -1), (backend.outbox, "BATCH_BYTES", 1)],
)
def test_a_request_numbers_a_share_and_pages_say_has_more(monkeypatch, module, bound, value):
    monkeypatch.setattr(module, bound, value)
    made = many(9)
    assert not Event.objects.exists()
    page = read()
    assert 0 < len(page.events) <= 2
    assert page.has_more
    assert read(customer=CustomerFactory()).has_more
    assert Reader().told("id") == [("created", order.pk) for order in made]


@pytest.fixture
def stuck(declare, monkeypatch):
    """A feed whose events cannot be stored, until the list is emptied."""
    errors, append = [], backend.log.append

    def failing_append(*arguments):
        for error in errors:
            raise error
        return append(*arguments)

    monkeypatch.setattr(backend.log, "append", failing_append)
    monkeypatch.setattr(backlog, "_stuck", {})
    reader = Reader(declare(Tag, lambda tag, change: Change(change, {"id": tag.name})))
    Tag.objects.create(name="first")
    numbering.number_all(reader.feed)
    errors.append(OperationalError("the disk is away"))
    Tag.objects.update(name="second")
    return reader, errors


def test_a_database_error_is_retried_and_a_stuck_backlog_is_reported(stuck):
    reader, errors = stuck
    page = reading.read(reader.feed, None, limit=5)
    assert (ids(page), page.has_more) == (["first"], True)
    assert reading.read(reader.feed, page.cursor, limit=5).has_more
    ok(get("/healthz"))

    OutboxRow.objects.update(written=F("written") - 11 * 10**6)
    ok(get("/healthz"))
    for model in (Head, Event, ScopeEntry):
        model.objects.filter(position__gt=0).update(position=F("position") - 11 * 10**6)
    page = reading.read(reader.feed, None, limit=5)
    assert ids(page) == ["first"]
    with pytest.raises(RetryLater, match="waited over 10 s"):
        reading.read(reader.feed, page.cursor, limit=5)
    refused(get("/healthz"), 503, "unavailable", reader.feed.name)
    assert "has not moved for 10 s: the disk is away" in next(verification.problems(print))

    errors.clear()
    ok(get("/healthz"))
    assert reader.told("id") == [("created", "first"), ("updated", "second")]
    assert Epoch.objects.count() == 1


def test_a_write_that_only_other_code_can_describe_is_kept(stuck):
    reader, errors = stuck
    errors.clear()
    sources, reader.feed.sources = reader.feed.sources, []
    assert reading.read(reader.feed, None, limit=5).has_more
    reader.feed.sources = sources
    assert reader.told("id")[-1] == ("updated", "second")


def test_a_woken_reader_gets_its_news_at_once_and_is_told_of_later_writes():
    first, cursor = OrderFactory(), None
    numbering.number_all(orders)
    second = OrderFactory()
    for order, has_more in [(first, True), (second, False)]:
        page = reading.read(orders, cursor, limit=5, is_woken=True)
        assert (ids(page), page.has_more) == ([order.pk], has_more)
        cursor = page.cursor
