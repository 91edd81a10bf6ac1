"""Every way of writing a tracked model gives its event."""

import json
import secrets

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F
from psycopg.sql import SQL, Identifier

from changes.errors import UntrackedWrite
from changes.models import Epoch, Event
from changes.utils.sql import run
from tests.changes.reading import Reader, history, payloads, read
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Coupon, GiftOrder, Order, RushOrder
from tests.support.api import postgres_only, sqlite_only
from tests.support.databases import another_program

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


def on(database, write):
    return pytest.param(write, marks=database)


UPDATES = {
    "update": lambda order: Order.objects.update(total=9),
    "update through a proxy": lambda order: RushOrder.objects.update(total=9),
    "update through a child": lambda order: GiftOrder.objects.update(total=9),
    "bulk_update": lambda order: Order.objects.bulk_update([Order(order.pk, total=9)], ["total"]),
    "upsert": lambda order: Order.objects.bulk_create(
        [Order(order.pk, customer=order.customer, total=9)],
        update_conflicts=True,
        update_fields=["total"],
        unique_fields=["pk"],
    ),
    "raw": lambda order: run("/* why */ update shop_order set total = 9"),
    "with": lambda order: run(
        "WITH n AS (SELECT 9) UPDATE shop_order SET total = (SELECT * FROM n)"
    ),
    "returning": lambda order: run("UPDATE shop_order SET total = 9 RETURNING id"),
    "another program": lambda order: another_program("UPDATE shop_order SET total = 9"),
    "brackets": on(sqlite_only, lambda order: run("UPDATE [shop_order] SET total = 9")),
    "only": on(postgres_only, lambda order: run("UPDATE ONLY shop_order SET total = 9")),
    "merge": on(
        postgres_only,
        lambda order: run(
            "MERGE INTO shop_order USING (SELECT 1) AS one ON true"
            " WHEN MATCHED THEN UPDATE SET total = 9"
        ),
    ),
    "two statements": on(
        postgres_only,
        lambda order: another_program(
            "SET session_replication_role = replica; UPDATE shop_order SET total = 9"
        ),
    ),
    "composed": on(
        postgres_only,
        lambda order: run(SQL("UPDATE {} SET total = 9").format(Identifier("shop_order"))),
    ),
}


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("write", UPDATES.values(), ids=UPDATES)
def test_an_update_that_sends_no_signal_gives_one_event(write):
    order = GiftOrder.objects.create(customer=CustomerFactory())
    reader = Reader().skip()
    write(order)
    assert reader.told("id", "total") == [("updated", order.pk, 9)]


@pytest.mark.parametrize(
    "write",
    [
        lambda order: CustomerFactory().order_set.add(order),
        lambda order: order.coupon.order_set.clear(),
        lambda order: order.coupon.delete(),
        lambda order: order.voucher.delete(),
    ],
    ids=["reverse add", "reverse clear", "SET_NULL", "SET_DEFAULT"],
)
def test_a_relation_that_django_updates_gives_an_event(write):
    order = OrderFactory(coupon=Coupon.objects.create(), voucher=Coupon.objects.create())
    reader = Reader().skip()
    write(order)
    assert reader.told("id") == [("updated", order.pk)]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    "statement",
    ['DELETE FROM "shop_order";', on(postgres_only, "TRUNCATE shop_customer CASCADE")],
)
def test_a_raw_deletion_is_described_as_the_record_last_was(statement):
    orders = OrderFactory.create_batch(3, customer=CustomerFactory(name="gone"))
    reader = Reader().skip()
    with transaction.atomic():
        run(statement)
        run("DELETE FROM shop_customer")
    assert reader.told("id", "customer") == [("deleted", order.pk, "gone") for order in orders]


def test_each_bulk_write_in_a_transaction_is_described_as_it_left_the_row(in_transaction):
    [order] = Order.objects.bulk_create([Order(customer=CustomerFactory())])
    for _ in range(2):
        Order.objects.update(total=F("total") + 1)
    order.customer.delete()
    told = [("created", 0), ("updated", 1), ("updated", 2), ("deleted", 2)]
    assert Reader().told("total") == told


def test_a_write_whose_relation_has_gone_since_gives_way_to_the_next():
    order, passing = OrderFactory(), CustomerFactory()
    reader = Reader().skip()
    Order.objects.update(customer=passing)
    Order.objects.update(customer=order.customer, total=2)
    Order.objects.bulk_create([Order(customer=passing)])
    run("DELETE FROM shop_order WHERE customer_id = %s", [passing.pk])
    passing.delete()
    assert reader.told("id", "total") == [("updated", order.pk, 2)]


@pytest.mark.django_db(transaction=True)
def test_a_creation_whose_relation_has_gone_since_is_told_by_the_next_write():
    order = OrderFactory()
    passing, order.customer = order.customer, CustomerFactory(name="stays")
    order.save()
    passing.delete()
    assert Reader().told("customer") == [("created", "stays")]


def test_a_changed_key_is_a_deletion_and_a_creation():
    order = OrderFactory()
    reader = Reader().skip()
    Order.objects.update(id=order.pk + 100)
    assert reader.told("id") == [("deleted", order.pk), ("created", order.pk + 100)]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("signalled", [False, True])
def test_no_writer_numbers_and_its_writes_wait_for_a_reader(request, signalled):
    if signalled:
        request.getfixturevalue("in_transaction")
    OrderFactory()
    Order.objects.update(total=1)
    assert not Event.objects.exists()
    assert Reader().told("total") == [("created", 0), ("updated", 1)]


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_role_needs_no_right_to_the_outbox():
    OrderFactory()
    reader, role = Reader().skip(), f"clerk_{secrets.token_hex(4)}"
    run(f"CREATE ROLE {role}; GRANT UPDATE ON shop_order TO {role}")
    try:
        another_program(
            f"SET ROLE {role}; SET search_path = ''; UPDATE public.shop_order SET total = 9"
        )
    finally:
        run(f"DROP OWNED BY {role}; DROP ROLE {role}")
    assert reader.told("total") == [("updated", 9)]


@pytest.mark.parametrize("first", ["0", "z"])
def test_a_projects_own_trigger_does_not_leave_a_stale_last_word(first):
    body = "UPDATE shop_order SET total = 7 WHERE id = NEW.id;"
    trigger = f'CREATE TRIGGER "{first}" AFTER INSERT ON shop_order FOR EACH ROW'
    if connection.vendor == "sqlite":
        run(f"{trigger} BEGIN {body} END")
    else:
        code = f"$$ BEGIN {body} RETURN NULL; END $$"
        run(f"CREATE FUNCTION own() RETURNS trigger LANGUAGE plpgsql AS {code}")
        run(f"{trigger} EXECUTE FUNCTION own()")
    OrderFactory()
    Order.objects.bulk_create([Order(customer=CustomerFactory())])
    assert [data["total"] for data in Reader().skip().copy.values()] == [7, 7]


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
def test_a_record_is_not_stored_without_its_event(in_transaction):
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
    assert history() == [("order.created", kept.pk)]
