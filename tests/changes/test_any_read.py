"""Functions that read random relations and columns, and declare none, under random backlogs."""

import itertools
import random
from collections import defaultdict

import pytest

from changes.install import table_check
from changes.log import audits, numbering
from changes.pipeline import batches
from tests.changes.modules import imported
from tests.changes.reading import Reader, verify
from tests.shop.models import Customer, Invoice, Line, Product, Tag

SCOPES = (0, 1)
Link = Invoice.tags.through


def rows(*querysets):
    return [list(it.order_by("pk").values_list()) for it in querysets]


def lines(it):
    return Line.objects.filter(invoice=it)


def parent(it):
    return rows(Customer.objects.filter(pk=it.customer_id))


# Each gives a number. With it goes what must stay the same for the engine to trust that number.
READS = {
    "it.customer_id": lambda it: [],
    "it.customer.pk": lambda it: [],
    "int(it.customer.name)": parent,
    "int(Customer.objects.get(pk=it.customer_id).name)": parent,
    "it.lines.count()": lambda it: rows(lines(it)),
    "sum(line.quantity for line in it.lines.all())": lambda it: rows(lines(it)),
    "Line.objects.filter(invoice=it, quantity__gt=0).count()": lambda it: rows(lines(it)),
    "sum(int(line.product.name) for line in it.lines.all())": (
        lambda it: rows(lines(it), Product.objects)
    ),
    "sum(map(int, it.lines.values_list('product__name', flat=True)))": (
        lambda it: rows(lines(it), Product.objects)
    ),
    "sum(int(tag.name) for tag in it.tags.all())": (
        lambda it: rows(Link.objects.filter(invoice=it), Tag.objects)
    ),
    "int(Product.objects.order_by('pk').first().name)": lambda it: rows(Product.objects),
}
FUNCTION = """
from changes.feeds import Change
from tests.shop.models import *

def describe(it, change):
    data = {{"id": it.pk, "memo": it.memo, "others": [{}, {}]}}
    is_hidden, scope = ({}) % 4 == 3, ({}) % 2
    if is_hidden:
        return None
    return Change(change, data, scopes={{"side": [scope]}})
"""


class World:
    """It remembers who could see each memo, which no two writes share."""

    def __init__(self, dice, describe, deciding):
        self.dice, self.describe, self.deciding = dice, describe, deciding
        self.numbers, self.visible = itertools.count(), defaultdict(set)
        # By memo: the invoice as it was written, and the rows that decided who saw it then.
        self.kept = {}

    def number(self):
        return 4 * next(self.numbers) + self.dice.choice([0, 0, 1, 1, 2, 3])

    def any(self, model):
        return self.dice.choice(list(model.objects.order_by("pk")))

    def one(self, model):
        return model.objects.filter(pk=self.any(model).pk)

    def fill(self):
        for model in (Customer, Product, Tag) * 3:
            model.objects.create(name=self.number())
        for _ in range(3):
            self.create()
            self.add_line(invoice := Invoice.objects.latest("pk"))
            invoice.tags.add(self.any(Tag))
        self.look()

    def create(self):
        Invoice.objects.create(customer=self.any(Customer), memo=self.number())

    def add_line(self, invoice):
        invoice.lines.create(product=self.any(Product), quantity=self.number())

    def write(self):
        invoice, number = self.any(Invoice), self.number()
        own = Invoice.objects.filter(pk=invoice.pk)
        writes = [
            *[lambda: own.update(memo=number)] * 7,
            lambda: own.update(memo=number, customer=self.any(Customer)),
            self.create,
            lambda: own.delete() if Invoice.objects.count() > 3 else None,
            *[lambda: self.one(Customer).update(name=number)] * 2,
            lambda: self.one(Product).update(name=number),
            lambda: self.one(Tag).update(name=number),
            lambda: self.add_line(invoice),
            lambda: lines(invoice).update(quantity=number),
            lambda: lines(invoice).update(invoice=self.any(Invoice), quantity=number),
            lambda: lines(invoice).delete(),
            lambda: invoice.tags.add(self.any(Tag)),
            invoice.tags.clear,
        ]
        self.dice.choice(writes)()
        self.look()

    def answers(self):
        return {it: self.describe(it, "created") for it in Invoice.objects.order_by("pk")}

    def look(self):
        for invoice, answer in self.answers().items():
            if invoice.memo not in self.visible and answer:
                self.kept[invoice.memo] = (invoice, self.deciding_rows(invoice))
            self.visible[invoice.memo].update([None, *answer.scopes["side"]] if answer else [])
        self.kept = {
            memo: (it, before)
            for memo, (it, before) in self.kept.items()
            if self.deciding_rows(it) == before and not self.has_lost_readers(it)
        }

    def has_lost_readers(self, written):
        if not (stored := Invoice.objects.filter(pk=written.pk).first()):
            return False
        answer = self.describe(stored, "created")
        return not answer or self.visible[written.memo] != {None, *answer.scopes["side"]}

    def deciding_rows(self, invoice):
        return [READS[it](invoice) for it in self.deciding]


@pytest.mark.django_db
@pytest.mark.parametrize("seed", range(24))
def test_copies_follow_with_no_leak_and_no_needless_merge(declare, monkeypatch, tmp_path, seed):
    dice, is_snapshot = random.Random(seed), seed % 3 > 0
    monkeypatch.setattr(numbering, "BATCH", dice.choice([1000, 5]))
    monkeypatch.setattr(batches, "PART", dice.choice([1000, 3]))
    reads = dice.choices(list(READS), k=4)
    module = imported(tmp_path, feeds=FUNCTION.format(*reads))
    options = {"fields": ["memo", "customer"]} if seed % 4 == 0 else {}
    feed = declare(Invoice, module.describe, scopes=["side"], snapshot=is_snapshot, **options)
    readers = {None: Reader(feed)} | {it: Reader(feed, side=it) for it in SCOPES}
    world = World(dice, module.describe, reads[2:])
    world.fill()

    for turn in range(5):
        # In odd seeds the first backlog is there before the engine has seen the function run.
        for _ in range(14 if turn or seed % 2 else 0):
            world.write()
        numbering.number_all(feed)
        table_check.heal()
        while feed in audits.due():
            audits.step(feed, 100)

        for scope, reader in readers.items():
            told = [data["memo"] for change, data in reader.news() if change != "deleted"]
            assert [memo for memo in told if scope not in world.visible[memo]] == []
            # Only the first turn may lack a trigger that would show that nothing has changed.
            if scope is None and (turn > 1 or not any(world.deciding_rows(world.any(Invoice)))):
                assert set(world.kept) <= set(told)
            shown = [it for it in world.answers().values() if it]
            expected = {
                it.data["id"]: it.data for it in shown if scope in (None, *it.scopes["side"])
            }
            assert not is_snapshot or reader.copy == expected
        world.kept.clear()
    assert not is_snapshot or verify() == []
