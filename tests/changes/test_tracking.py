"""Every way of writing a tracked model appends its event or is refused."""

import json

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F

from changes.errors import UntrackedWrite
from changes.guard import untracked
from changes.models import Epoch, Event
from changes.tracking import announce
from tests.changes.reading import history, payloads, read
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Coupon, GiftOrder, Order, RushOrder

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("model", [Order, RushOrder, GiftOrder])
def test_saves_and_deletes_append_once_whichever_class_sends_them(model):
    order = model.objects.create(customer=CustomerFactory())
    pk = order.pk
    model.objects.update_or_create(pk=pk, defaults={"total": 5})
    order.delete()
    assert history() == [("order.created", pk), ("order.updated", pk), ("order.deleted", pk)]


def test_a_cascade_describes_each_record_while_its_relations_exist():
    customer = CustomerFactory(name="gone")
    made = {order.pk for order in OrderFactory.create_batch(3, customer=customer)}
    cursor = read().cursor
    customer.delete()
    events = [event["data"] for event in payloads(read(cursor))]
    assert {data["id"] for data in events} == made
    assert [data["customer"] for data in events] == ["gone"] * 3


def test_events_describe_the_row_and_not_a_stale_instance():
    stale, moved_to = OrderFactory(), CustomerFactory()
    Order.objects.update_or_create(pk=stale.pk, defaults={"customer": moved_to})
    twin = Order.objects.get()
    twin.total = F("total") + 2
    twin.save()
    stale.save(update_fields=["audience"])
    stale.delete()
    twin.delete()
    events = [
        (event["event_type"], event["data"]["total"]) for event in payloads(read(customer=moved_to))
    ]
    assert events == [("order.updated", 0), *[("order.updated", 2)] * 2, ("order.deleted", 2)]


def raw(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


SILENT_WRITES = {
    "update": lambda order: Order.objects.update(total=9),
    "update through a proxy": lambda order: RushOrder.objects.update(total=9),
    "update through a child": lambda order: GiftOrder.objects.update(total=9),
    "base manager": lambda order: Order._base_manager.update(total=9),
    "bulk_create": lambda order: Order.objects.bulk_create([Order(customer=order.customer)]),
    "bulk_create ignoring conflicts": lambda order: Order.objects.bulk_create(
        [Order(customer=order.customer)], ignore_conflicts=True
    ),
    "bulk_update": lambda order: Order.objects.bulk_update([Order(order.pk, total=9)], ["total"]),
    "reverse add": lambda order: CustomerFactory().order_set.add(order),
    "reverse clear": lambda order: order.coupon.order_set.clear(),
    "SET_NULL": lambda order: order.coupon.delete(),
    "SET_DEFAULT": lambda order: order.voucher.delete(),
    "raw update": lambda order: raw("update shop_order set total = 9"),
    "raw delete": lambda order: raw("DELETE FROM shop_order"),
}


@pytest.mark.parametrize("write", SILENT_WRITES.values(), ids=SILENT_WRITES)
def test_a_write_that_sends_no_signal_is_refused(write):
    coupon, voucher = Coupon.objects.create(), Coupon.objects.create()
    order = GiftOrder.objects.create(customer=CustomerFactory(), coupon=coupon, voucher=voucher)
    before = list(Order.objects.values())
    with pytest.raises(UntrackedWrite, match=r"shop\.Order"), transaction.atomic():
        write(order)
    assert list(Order.objects.values()) == before


def test_set_null_that_touches_no_record_is_allowed():
    OrderFactory()
    Coupon.objects.create().delete()
    assert not Coupon.objects.exists()


def test_bulk_writes_can_be_announced():
    with transaction.atomic(), untracked():
        made = Order.objects.bulk_create(OrderFactory.build_batch(30, customer=CustomerFactory()))
        announce(made, "created")
    assert history() == [("order.created", order.pk) for order in made]


def test_a_fixture_appends(tmp_path):
    fields = {"customer": CustomerFactory().pk}
    fixture = tmp_path / "orders.json"
    fixture.write_text(json.dumps([{"model": "shop.order", "pk": 7, "fields": fields}]))
    call_command("loaddata", fixture, verbosity=0)
    assert history() == [("order.created", 7)]


def test_a_fixture_cannot_overwrite_the_history(tmp_path):
    fixture = tmp_path / "epochs.json"
    fixture.write_text(serializers.serialize("json", Epoch.objects.all()))
    with pytest.raises(UntrackedWrite, match="--exclude changes"):
        call_command("loaddata", fixture, verbosity=0)


@pytest.mark.django_db(transaction=True)
def test_a_record_is_not_stored_without_its_event():
    with pytest.raises(ValueError, match="negative"):
        OrderFactory(total=-1)
    assert not Order.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_rolled_back_writes_leave_no_event_and_the_rest_are_numbered():
    with transaction.atomic():
        with transaction.atomic():
            OrderFactory()
            transaction.set_rollback(True)
        kept = OrderFactory()
        assert Event.objects.get().position is None
    assert Event.objects.get(position__isnull=False).record_id == str(kept.pk)
