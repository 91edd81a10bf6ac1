import threading
from contextlib import contextmanager

import pytest
from django.db import transaction

from changes.tracking import hints, watermark
from changes.utils import sql
from tests.changes.reading import payloads, read
from tests.factories import OrderFactory
from tests.shop.models import Order
from tests.support.api import postgres_only
from tests.support.waiting import eventually, in_thread

pytestmark = [pytest.mark.django_db(transaction=True), postgres_only]


@pytest.fixture(autouse=True)
def order(monkeypatch):
    """It comes with a mark that has moved, and that time does not end."""
    monkeypatch.setattr(watermark, "TRUSTED_SECONDS", 3600)
    monkeypatch.setattr(watermark, "marks", {})
    order = OrderFactory(total=0)
    eventually(lambda: OrderFactory() and watermark.marks["orders"].cleared, 120)
    return order


@contextmanager
def unnumbered():
    hints.state.paused = True
    try:
        yield
    finally:
        hints.state.paused = False


def set_total(order, total):
    with unnumbered():
        Order.objects.filter(pk=order.pk).update(total=total)


def totals(order):
    events = payloads(read(limit=100_000))
    return [event["data"]["total"] for event in events if event["data"]["id"] == order.pk]


@contextmanager
def late_write(order, total):
    """It takes its id at once, and commits at the end."""
    written, may_commit = threading.Event(), threading.Event()

    @transaction.atomic
    def write():
        set_total(order, total)
        written.set()
        may_commit.wait(30)

    writer = in_thread(write)
    assert written.wait(30)
    try:
        yield
    finally:
        may_commit.set()
        writer.result()


def test_a_write_that_commits_after_many_later_ones_keeps_its_place(order):
    with late_write(order, 1):
        OrderFactory.create_batch(6)
    set_total(order, 2)
    assert totals(order) == [0, 1, 2]


def test_the_mark_passes_an_id_only_after_the_transactions_that_could_hold_it():
    mark, cleared = watermark.Watermark(), []
    for xact, oldest_open in [(10, 10), (20, 15), (30, 15), (40, 20), (50, 21), (60, 60)]:
        mark = mark.moved(watermark.Moment(xact, oldest_open, True), xact * 100, 0, 0)
        cleared.append(mark.cleared)
    assert cleared == [0, 0, 0, 0, 1000, 4000]


def test_numbering_inside_an_older_transaction_does_not_move_the_mark(order):
    with transaction.atomic(), unnumbered():
        OrderFactory()
        before = watermark.marks["orders"]
        assert not read(limit=100_000).backlog
    assert watermark.marks["orders"] == before


def set_sequence(value):
    sql.run("SELECT setval(pg_get_serial_sequence('changes_outbox', 'id'), %s)", [value])


def test_a_write_is_served_after_the_sequence_was_set_back(order):
    set_sequence(1)
    watermark.marks["orders"] = watermark.marks["orders"]._replace(cleared=1000)
    set_total(order, 1)
    assert totals(order) == [0, 1]


@pytest.mark.parametrize("doubt", [{"tag": -1}, {"since": -1e9}], ids=["lost history", "old"])
def test_a_doubtful_mark_is_not_used(order, doubt):
    set_total(order, 1), set_total(order, 2)
    [(first,)] = sql.run("SELECT min(id) FROM changes_outbox WHERE feed = 'orders'")
    watermark.marks["orders"] = watermark.marks["orders"]._replace(cleared=first, **doubt)
    assert totals(order) == [0, 1, 2]
