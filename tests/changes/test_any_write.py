"""Random writes of every kind, from writers at once, leave every copy equal to the tables."""

import random
import threading
from contextlib import nullcontext, suppress

import pytest
from django.core.exceptions import ObjectDoesNotExist
from django.db import DatabaseError, connection, models, transaction
from django.db.migrations import AddField, RemoveField, RenameField
from django.db.models import F
from taggit.models import Tag as Label

from changes.feeds import Change
from changes.log import numbering
from changes.pipeline import batches, fan_out
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader, verify
from tests.shop.models import (
    Agent,
    Comment,
    Coupon,
    Customer,
    GiftOrder,
    Invoice,
    Issue,
    Line,
    Order,
    Product,
    Tag,
)
from tests.support.databases import another_program
from tests.support.migrating import migrate, update
from tests.support.waiting import in_thread

CUSTOMERS = (1, 2, 3)


def describe_order(order, change, previous):
    data = {"id": order.pk, "customer": order.customer.pk, "total": order.total}
    return Change(
        change, data | {"coupon": order.coupon_id}, scopes={"customer": [data["customer"]]}
    )


class Writer:
    def __init__(self, seed):
        self.dice = random.Random(seed)

    def any(self, model):
        pks = list(model.objects.order_by("pk").values_list("pk", flat=True))
        return model.objects.get(pk=self.dice.choice(pks or [0]))

    def some(self, model):
        return model.objects.alias(n=F("pk") % 3).filter(n=self.dice.randrange(3))

    def number(self):
        return self.dice.randrange(1000)

    def customer(self):
        return self.dice.choice(CUSTOMERS)

    def save(self, record, **values):
        vars(record).update(values)
        record.save(**self.dice.choice([{}, {"update_fields": values}]))

    def new_orders(self):
        return [Order(customer_id=self.customer(), total=self.number()) for _ in range(3)]

    def upsert(self):
        order = Order(self.any(Order).pk, customer_id=self.customer())
        fields = {"update_fields": ["customer"], "unique_fields": ["pk"]}
        Order.objects.bulk_create([order], update_conflicts=True, **fields)

    def replace_customer(self):
        with transaction.atomic():
            Customer.objects.filter(pk=(pk := self.customer())).delete()
            Customer.objects.create(pk=pk)

    def several(self):
        with transaction.atomic():
            for _ in range(3):
                self.write()
            transaction.set_rollback(self.dice.random() < 0.3)

    def from_outside(self, statement):
        # On SQLite it would wait for this very transaction.
        if not connection.in_atomic_block:
            another_program(statement)

    def write_issue(self):
        number, owner = self.number(), self.dice.choice([Issue, Issue, Agent])
        agent = self.some(Agent).last()
        writes = [
            *[lambda: Issue.objects.create(customer=self.customer(), agent=agent)] * 3,
            *[lambda: self.any(owner).labels.add(f"label {number % 3}")] * 3,
            *[lambda: self.any(owner).comments.create(author_id=self.customer())] * 3,
            lambda: Agent.objects.create(name=number),
            lambda: self.some(Agent).update(name=number),
            lambda: Agent.objects.update(logins=number),
            lambda: self.some(Issue).update(agent=agent, customer=self.customer()),
            lambda: self.any(owner).labels.clear(),
            lambda: Label.objects.filter(pk=self.any(Label).pk).update(name=f"new {number}"),
            lambda: self.some(Comment).update(text=number),
            lambda: self.some(Comment).update(author=self.customer(), likes=number),
            lambda: self.some(Comment).update(about_id=self.any(Issue).pk),
            lambda: self.some(Comment).update(kind=self.any(Comment).kind),
            lambda: self.some(Customer).update(name=number),
            lambda: self.any(self.dice.choice([Agent, Comment, Issue, Label])).delete(),
        ]
        self.dice.choice(writes)()

    def write(self):
        empty = "TRUNCATE" if connection.vendor == "postgresql" else "DELETE FROM"
        number, customer = self.number(), self.customer()
        writes = [
            *[lambda: Invoice.objects.create(customer_id=customer)] * 2,
            *[lambda: self.any(Invoice).lines.create(product=self.any(Product))] * 2,
            *[self.several] * 6,
            *[self.write_issue] * 20,
            lambda: Order.objects.create(customer_id=customer, coupon=Coupon.objects.create()),
            lambda: GiftOrder.objects.create(customer_id=customer),
            lambda: Order.objects.bulk_create(self.new_orders()),
            lambda: self.save(self.any(Order), total=number),
            lambda: self.save(self.any(GiftOrder), customer_id=customer),
            lambda: self.save(self.any(Invoice), customer_id=customer),
            lambda: self.some(Order).update(total=F("total") + 1),
            lambda: self.some(Order).update(customer=customer),
            lambda: self.some(Invoice).update(customer=customer, memo=number),
            lambda: Order.objects.bulk_update([Order(self.any(Order).pk, total=number)], ["total"]),
            lambda: Order.objects.filter(pk=self.any(Order).pk).update(id=F("id") + 10**6 + number),
            self.upsert,
            lambda: self.any(Order).delete(),
            lambda: self.any(self.dice.choice([Coupon, Invoice, Product, Tag])).delete(),
            self.replace_customer,
            lambda: Product.objects.create(name=number),
            lambda: self.some(Product).update(name=number),
            lambda: self.some(Line).update(invoice=self.any(Invoice), quantity=number),
            lambda: self.any(Invoice).tags.create(name=number),
            lambda: self.any(Invoice).tags.set([self.any(Tag)]),
            lambda: self.some(Tag).update(name=number),
            lambda: run("DELETE FROM shop_order WHERE id = %s", [self.any(Order).pk]),
            lambda: run(f"{empty} shop_line") if number < 200 else None,
            lambda: self.from_outside(
                f"UPDATE shop_order SET customer_id = {customer} WHERE total < 200"
            ),
            lambda: self.from_outside(f"UPDATE shop_line SET quantity = {number}"),
        ]
        # Writers get in each other's way, and such a write is rolled back like any other.
        savepoint = transaction.atomic() if connection.in_atomic_block else nullcontext()
        with suppress(DatabaseError, ObjectDoesNotExist), savepoint:
            self.dice.choice(writes)()

    def play(self):
        if connection.vendor == "postgresql":
            run("SET lock_timeout = '200ms'")
        for _ in range(80):
            self.write()


def migrations():
    extra = AddField("order", "extra", models.IntegerField(default=1))
    there, back = RenameField("order", "total", "sum"), RenameField("order", "sum", "total")
    for steps in (
        [update("Invoice", memo="migrated")],
        [extra, RemoveField("order", "extra"), there, update("Order", sum=F("sum") + 7), back],
    ):
        # It may lose a deadlock to a writer, and an operator would then run it again.
        for _ in range(20):
            with suppress(DatabaseError):
                migrate(steps)
                break
        else:
            pytest.fail("A migration never got through.")


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("seed", range(3))
def test_copies_equal_the_tables_and_no_scope_sees_anothers_data(declare, monkeypatch, seed):
    monkeypatch.setattr(numbering, "BATCH", [1000, 7, 2][seed % 3])
    monkeypatch.setattr(batches, "PART", [3, 1000][seed % 2])
    monkeypatch.setattr(fan_out, "MOST_TOUCHED", [3000, 2, 1][seed % 3])
    monkeypatch.setattr(fan_out, "SLICE", [250, 1, 1][seed % 3])
    Customer.objects.bulk_create(map(Customer, CUSTOMERS))
    feeds = [
        declare(Order, describe_order, scopes=["customer"], exact=True),
        declare(GiftOrder, describe_order, scopes=["customer"], exact=True),
        declare(Invoice, describing.invoice, **describing.INVOICE),
        declare(Issue, describing.issue, snapshot=seed != 1, **describing.ISSUE),
    ]
    readers = {(feed, None): Reader(feed) for feed in feeds}
    readers |= {(feed, pk): Reader(feed, customer=pk) for feed in feeds for pk in CUSTOMERS}
    done = threading.Event()

    def follow():
        while not done.wait(0.05):
            for reader in readers.values():
                reader.news()

    following = in_thread(follow)
    try:
        writers = [in_thread(Writer(f"{seed} {n}").play) for n in range(4)]
        migrations()
        for writer in writers:
            writer.result()
    finally:
        done.set()
    following.result()

    for (feed, customer), reader in readers.items():
        [source] = feed.sources
        stored = [source.describe(record, "created").data for record in source.records()]
        expected = {data["id"]: data for data in stored if customer in (None, data["customer"])}
        assert reader.skip().copy == expected
        assert customer is None or {data["customer"] for _, data in reader.seen} <= {customer}
    assert len(readers[feeds[0], None].seen) > 30
    assert len(readers[feeds[3], None].seen) > 10
    assert verify() == []
