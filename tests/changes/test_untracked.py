import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, connection, transaction

from changes.errors import UntrackedWrite
from changes.guard import untracked
from changes.tracking import announce
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Invoice, Line, Order, Product, Tag
from tests.support.waiting import in_thread

in_and_out_of_a_transaction = pytest.mark.parametrize(
    "transactional", [pytest.param(t, marks=pytest.mark.django_db(transaction=t)) for t in (0, 1)]
)
pytestmark = pytest.mark.django_db


@in_and_out_of_a_transaction
def test_bulk_and_raw_writes_are_hidden_until_the_block_ends(transactional):
    order = OrderFactory()
    with untracked():
        Order.objects.update(total=1)
        assert run("UPDATE shop_order SET total = 2 RETURNING total") == [(2,)]
        with pytest.raises(IntegrityError), transaction.atomic():
            Order.objects.bulk_create([order])
    Order.objects.update(total=3)
    assert Reader().told("total") == [("created", 0), ("updated", 3)]


@in_and_out_of_a_transaction
def test_an_async_update_is_hidden(transactional):
    async def update():
        with untracked():
            await Order.objects.aupdate(total=1)
        await Order.objects.aupdate(total=2)

    OrderFactory()
    async_to_sync(update)()
    assert Reader().told("total") == [("created", 0), ("updated", 2)]


@pytest.mark.django_db(transaction=True)
def test_other_connections_are_not_hidden_and_no_transaction_is_forced():
    OrderFactory()
    with untracked():
        Order.objects.update(total=1)
        in_thread(Order.objects.update, total=2).result()
        connection.cursor().execute("VACUUM")
    assert Reader().told("total") == [("created", 0), ("updated", 2)]


def test_saves_deletes_and_cascades_still_give_events(declare):
    invoices = Reader(declare(Invoice, describing.invoice, **describing.INVOICE))
    invoice, tag = Invoice.objects.create(customer=CustomerFactory()), Tag.objects.create(name="t")
    invoice.tags.add(tag)
    invoices.skip()
    orders = Reader()
    with untracked():
        order = OrderFactory()
        assert orders.told() == [("created",)]
        order.customer.delete()
        Line.objects.create(invoice=invoice, product=Product.objects.create(name="p"))
        assert invoices.told("lines") == [("updated", [["p", 1]])]
        tag.delete()
    assert orders.told() == [("deleted",)]
    assert invoices.told("tags") == [("updated", [])]


@pytest.mark.parametrize("hiding", [untracked, transaction.atomic])
def test_announced_writes_are_told_once_and_as_stored(hiding):
    with hiding():
        made = Order.objects.bulk_create(OrderFactory.build_batch(30, customer=CustomerFactory()))
        announce(made, "created")
        Order.objects.update(total=1)
        announce(made, "updated")
        run("DELETE FROM shop_order")
        announce(made, "deleted")
    told = Reader().told("id", "total")
    assert [event[:2] for event in told] == [
        (change, order.pk) for change in ("created", "updated", "deleted") for order in made
    ]
    assert {event[2] for event in told if event[0] == "updated"} == {1}


def test_a_hidden_write_after_a_tracked_one_is_announced():
    made = Order.objects.bulk_create([Order(customer=CustomerFactory())])
    with untracked():
        Order.objects.update(total=1)
        announce(made, "updated")
    assert Reader().told("total") == [("created", 0), ("updated", 1)]


@pytest.mark.django_db(transaction=True)
def test_announcing_outside_a_transaction_is_refused():
    with pytest.raises(UntrackedWrite, match="inside the transaction"):
        announce([OrderFactory()], "updated")
