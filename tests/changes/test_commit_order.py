"""Events come in the order of their commits, whoever wrote them and whenever they are numbered."""

import random
from contextlib import ExitStack

import pytest
from django.db import transaction

from changes.capture import outbox
from changes.feeds import Change
from changes.install import table_check
from changes.log import numbering
from changes.models import OutboxRow
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader, verify
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Book, Invoice, Line, Order, Product
from tests.support.api import postgres_only
from tests.support.databases import another_connection, another_program
from tests.support.environment import POSTGRES_URL
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db(transaction=True)

UPDATE = "UPDATE shop_order SET total = {} WHERE id = {}"


def save(pk, total):
    order = Order.objects.get(pk=pk)
    order.total = total
    order.save()


WRITERS = {
    "save": save,
    "update": lambda pk, total: Order.objects.filter(pk=pk).update(total=total),
    "after a comment": lambda pk, total: run(f"/* {'x' * 200} */ {UPDATE.format(total, pk)}"),
    "another program": lambda pk, total: another_program(UPDATE.format(total, pk)),
}


@pytest.fixture
def pks():
    return [order.pk for order in OrderFactory.create_batch(4)]


@pytest.fixture
def reader(pks):
    return Reader().skip()


def totals(reader):
    return [total for _, total in reader.told("total")]


@pytest.mark.parametrize("signalled", [False, True])
@pytest.mark.parametrize("batch", [1000, 2])
def test_events_are_in_commit_order_for_every_writer(
    request, monkeypatch, pks, reader, batch, signalled
):
    if signalled:
        request.getfixturevalue("in_transaction")
    monkeypatch.setattr(numbering, "BATCH", batch)
    dice, committed, seen = random.Random(batch), [], []
    with ExitStack() as stack:
        # Each has a row of its own. On SQLite, one that is open would stop all other writers.
        programs = {pk: stack.enter_context(another_connection()) for pk in pks[1:]}
        written = {pk: [] for pk in programs}
        for total in range(1, 150):
            pk = dice.choice(pks)
            if pk not in programs:
                dice.choice(list(WRITERS.values()))(pk, total)
                committed.append(total)
                continue
            if not written[pk]:
                programs[pk].execute("BEGIN")
            programs[pk].execute(UPDATE.format(total, pk))
            written[pk].append(total)
            if dice.random() < 0.4 or not POSTGRES_URL:
                programs[pk].execute(end := dice.choice(["COMMIT"] * 4 + ["ROLLBACK"]))
                committed += written[pk] if end == "COMMIT" else []
                written[pk] = []
            seen += totals(reader) if dice.random() < 0.05 else []
    assert seen + totals(reader) == committed


IMMEDIATE = "SET CONSTRAINTS ALL IMMEDIATE"


@postgres_only
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1], []),
        ([1, IMMEDIATE], []),
        ([IMMEDIATE, 1], []),
        ([1, IMMEDIATE, IMMEDIATE], [2]),
        ([IMMEDIATE, 1], [2, IMMEDIATE]),
        ([1, "SAVEPOINT s", IMMEDIATE, "ROLLBACK TO s"], []),
        (["SAVEPOINT s", "UPDATE shop_order SET total = 0", "ROLLBACK TO s", 1], [2]),
        ([1, "RESET ALL"], [2]),
        (["SET LOCAL session_replication_role = replica", 1], []),
    ],
)
def test_a_transaction_takes_its_place_when_it_commits(pks, reader, before, after):
    with another_connection() as first:
        for step in ["BEGIN", *before, None, *after, "COMMIT"]:
            if step is None:
                another_program(UPDATE.format(9, pks[1]))
            else:
                first.execute(UPDATE.format(step, pks[0]) if isinstance(step, int) else step)
    assert totals(reader) == [9, *(step for step in before + after if isinstance(step, int))]


@postgres_only
def test_constraints_that_are_checked_in_the_writes_own_message_do_not_place_it(pks, reader):
    with another_connection() as first:
        first.execute(f"BEGIN; {UPDATE.format(1, pks[0])}; {IMMEDIATE}")
        another_program(f"{UPDATE.format(9, pks[1])}; {IMMEDIATE}")
        first.execute("COMMIT")
    assert totals(reader) == [9, 1]


@postgres_only
def test_a_transaction_that_reads_its_own_feed_keeps_each_records_order(pks, reader):
    with transaction.atomic():
        save(pks[0], 1)
        another_program(UPDATE.format(2, pks[1]))
        save(pks[1], 3)
        assert totals(reader) == [2, 1, 3]
        save(pks[1], 4)
    assert totals(reader) == [4]


def test_records_that_related_rows_touch_keep_the_order_of_those_writes(declare):
    reader = Reader(declare(Invoice, describing.invoice, **describing.INVOICE))
    invoices = [Invoice.objects.create(customer=CustomerFactory()) for _ in range(4)]
    lines = [invoice.lines.create(product=Product.objects.create()) for invoice in invoices]
    reader.skip()
    Product.objects.filter(pk=lines[2].product_id).update(name="renamed")
    Line.objects.filter(pk=lines[3].pk).update(quantity=2)
    Product.objects.filter(pk=lines[0].product_id).update(name="renamed")
    invoices[1].save()
    Line.objects.filter(pk=lines[3].pk).update(quantity=3)
    invoices[0].save()
    invoices[1].save()
    invoices[0].lines.update(quantity=4)
    # The renaming shows in the event of the first invoice's own write, which was waiting.
    pks = [invoices[n].pk for n in (2, 3, 1, 3, 0, 1, 0)]
    assert [id for _, id in reader.told("id")] == pks


def test_a_record_that_is_read_from_its_tables_is_deleted_in_its_turn(declare):
    reader = Reader(declare(Book, lambda book, change: Change(change, {"id": book.pk})))
    first, second = (Book.objects.create() for _ in range(2))
    reader.skip()
    first.save(), second.save()
    Book.objects.filter(pk=first.pk).delete()
    assert reader.told("id") == [("updated", second.pk), ("deleted", first.pk)]


@postgres_only
def test_a_backup_keeps_the_order_of_writes_that_wait(pks, reader):
    with transaction.atomic():
        save(pks[0], 1)
        in_thread(save, pks[1], 2).result(20)
    fields = [field.name for field in OutboxRow._meta.concrete_fields]
    rows = [dict(zip(fields, row, strict=True)) for row in outbox.portable(OutboxRow.objects.all())]
    found = [(row["row_key"], row["ticket"]) for row in sorted(rows, key=lambda row: row["id"])]
    assert found == [(str(pks[1]), 0), (str(pks[0]), 0)]


@postgres_only
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("ALTER TABLE changes_ticket DISABLE TRIGGER USER", "SELECT"),
        ("SELECT", "DELETE FROM changes_ticket"),
        ("ALTER SEQUENCE changes_commit_order RESTART", "SELECT"),
    ],
    ids=["no trigger", "lost tickets", "sequence set back"],
)
def test_upkeep_makes_up_for_damage_to_the_tickets(pks, reader, before, after):
    run(before)
    with transaction.atomic():
        save(pks[0], 1)
        another_program(UPDATE.format(2, pks[1]))
        save(pks[1], 3)
    run(after)
    table_check.heal()
    assert [reader.skip().copy[pk]["total"] for pk in pks[:2]] == [1, 3]
    assert verify() == []
    assert not OutboxRow.objects.exists()
