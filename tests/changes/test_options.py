"""`previous`, `fields`, `key`, `related`, and models of every shape."""

import secrets
from datetime import datetime, timedelta, timezone

import pytest
from django.contrib.auth.models import Group, User
from django.db import transaction

from changes.capture import outbox
from changes.feeds import Change
from changes.guard import untracked
from changes.log import driver
from changes.models import Description, Event, OutboxRow
from changes.tracking import announce
from changes.utils.sql import run
from tests.changes import describing
from tests.changes.reading import Reader, verify
from tests.factories import CustomerFactory, StaffFactory
from tests.shop.models import (
    Book,
    Customer,
    Invoice,
    Line,
    Page,
    Product,
    Reading,
    Seat,
    Span,
    Tag,
    Team,
    Ticket,
)
from tests.support.api import postgres_only, sqlite_only
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db


def test_previous_is_the_record_before_an_update(declare):
    reader = Reader(declare(Ticket, describing.ticket, scopes=["team"]))
    ticket = Ticket.objects.create(code="a")
    Ticket.objects.update(status="held")
    ticket.status = "done"
    ticket.save()
    ticket.delete()
    assert reader.told("was", "status") == [
        ("created", None, "open"),
        ("updated", "open", "held"),
        ("updated", "held", "done"),
        ("deleted", None, "done"),
    ]


def test_a_third_parameter_with_a_default_and_another_name_is_left_alone(declare):
    feed = declare(Tag, lambda tag, change, kind="tag": Change(change, {"id": kind}))
    Tag.objects.create()
    assert Reader(feed).told("id") == [("created", "tag")]


def test_only_the_chosen_fields_count_and_are_copied(declare):
    reader = Reader(declare(Ticket, describing.fields("status"), fields=["status"]))
    ticket = Ticket.objects.create(code="a", text="private")
    ticket.text = "more private"
    ticket.save()
    Ticket.objects.update(hours=2, status="open")
    Ticket.objects.update(status="done")
    assert "private" not in str(list(OutboxRow.objects.values()))
    assert reader.told("status") == [("created", "open"), ("updated", "done")]


@pytest.mark.parametrize("related", [[], ["team"]])
def test_a_changed_custom_key_is_a_deletion_and_a_creation(declare, related):
    def describe(ticket, change):
        return Change(change, {"id": ticket.code, "hours": ticket.hours})

    reader = Reader(declare(Ticket, describe, key="code", related=related))
    one, two = (Ticket.objects.create(code=code, hours=n) for n, code in enumerate("ab"))
    reader.skip()
    one.code = "c"
    one.save()
    assert reader.told("id") == [("deleted", "a"), ("created", "c")]
    for ticket, code in [(one, "x"), (two, "c"), (one, "b")]:
        Ticket.objects.filter(pk=ticket.pk).update(code=code)
    assert {id: data["hours"] for id, data in reader.skip().copy.items()} == {"b": 0, "c": 1}


def test_a_subject_key_or_type_of_any_length_is_served_whole(declare):
    long = secrets.token_urlsafe(3000) + "🙂"

    def describe(ticket, change):
        return Change(long, {"id": ticket.text}, subject={"text": ticket.text + "\0"})

    reader = Reader(declare(Ticket, describe, key="text", exact=True))
    Ticket.objects.create(code="a", text=long)
    assert reader.told("id") == [(long, long)]
    assert Event.objects.get().subject == long[:400]


@pytest.fixture
def invoice(declare):
    feed = declare(Invoice, describing.invoice, **describing.INVOICE)
    with transaction.atomic():
        invoice = Invoice.objects.create(customer=CustomerFactory())
        Line.objects.create(invoice=invoice, product=Book.objects.create(name="pen"))
        invoice.tags.add(Tag.objects.create(name="due"))
    invoice.reader = Reader(feed)
    assert invoice.reader.told("lines", "tags") == [("created", [["pen", 1]], ["due"])]
    return invoice


RELATED_WRITES = {
    "line updated": (lambda i: i.lines.update(quantity=2), [["pen", 2]], ["due"]),
    "line deleted": (lambda i: run("DELETE FROM shop_line"), [], ["due"]),
    "product renamed": (lambda i: Book.objects.update(name="ink"), [["ink", 1]], ["due"]),
    "product deleted": (lambda i: Product.objects.all().delete(), [], ["due"]),
    "tag renamed": (lambda i: Tag.objects.update(name="paid"), [["pen", 1]], ["paid"]),
    "tag unlinked": (lambda i: i.tags.clear(), [["pen", 1]], []),
    "tag deleted": (lambda i: Tag.objects.get().delete(), [["pen", 1]], []),
    "tag linked": (lambda i: i.tags.create(name="new"), [["pen", 1]], ["due", "new"]),
}


@pytest.mark.parametrize(("write", "lines", "tags"), RELATED_WRITES.values(), ids=RELATED_WRITES)
def test_a_change_to_a_related_row_is_an_update(invoice, write, lines, tags):
    write(invoice)
    assert invoice.reader.told("lines", "tags") == [("updated", lines, tags)]


def test_unrelated_rows_and_links_that_were_there_give_nothing(invoice):
    invoice.tags.add(Tag.objects.get())
    Product.objects.create()
    Tag.objects.create().delete()
    assert invoice.reader.news() == []


def test_a_line_that_moves_updates_both_invoices_and_a_deletion_keeps_its_lines(invoice):
    other = Invoice.objects.create(customer=invoice.customer)
    invoice.reader.skip()
    Line.objects.update(invoice=other)
    assert invoice.reader.told("lines") == [("updated", []), ("updated", [["pen", 1]])]
    other.delete()
    assert invoice.reader.told("lines") == [("deleted", [["pen", 1]])]


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_writer_that_commits_late_does_not_leave_a_stale_last_word(invoice):
    with transaction.atomic():
        invoice.memo = "late"
        invoice.save()
        in_thread(lambda: Line.objects.update(quantity=5)).result(timeout=20)
    assert invoice.reader.told("memo", "lines")[-1] == ("updated", "late", [["pen", 5]])


def test_a_child_includes_its_parents_table(declare):
    def describe(book, change, previous):
        was = previous and [previous.name, previous.author]
        return Change(change, {"id": book.pk, "is": [book.name, book.author], "was": was})

    reader = Reader(declare(Book, describe))
    book = Book.objects.create(name="a", author="b")
    Product.objects.create()
    assert reader.told("is", "was") == [("created", ["a", "b"], None)]
    Product.objects.update(name="c")
    assert reader.told("is", "was") == [("updated", ["c", "b"], ["a", "b"])]
    Book.objects.update(author="d")
    assert reader.told("is", "was") == [("updated", ["c", "d"], ["c", "b"])]
    book.delete(keep_parents=True)
    assert reader.told("is") == [("deleted", ["c", "d"])]


def test_a_function_that_raises_stops_a_childs_save(declare):
    declare(
        Book, lambda book, change: Change(change, {"id": 1 / len(book.name)}), in_transaction=True
    )
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        Book.objects.create()


def test_an_automatic_through_model_can_be_tracked(declare):
    reader = Reader(declare(User.groups.through, describing.fields("group_id")))
    user, (one, two) = StaffFactory(), (Group.objects.create(name=name) for name in "ab")
    User.groups.through.objects.create(user=user, group=one)
    user.groups.set([two])
    user.delete()
    told = [("created", one.pk), ("deleted", one.pk), ("created", two.pk), ("deleted", two.pk)]
    assert reader.told("group_id") == told


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("model", "key"),
    [
        (Seat, {"row": "a", "number": 1}),
        (Reading, {"at": datetime(2026, 1, 1, 0, 0, 0, 5, timezone(timedelta(hours=2)))}),
        (Span, {"length": timedelta(hours=1)}),
    ],
)
def test_a_composite_key_or_a_time_identifies_a_record(declare, model, key):
    reader = Reader(declare(model, describing.fields("state"), exact=True))
    record = model.objects.create(**key)
    assert reader.told("state") == [("created", "")]
    with transaction.atomic(), untracked():
        model.objects.update(state="taken")
        announce([record], "updated")
    assert verify() == []
    record.delete()
    assert reader.told("state") == [("updated", "taken"), ("deleted", "taken")]


def test_the_longest_key_that_a_table_takes_is_served(declare):
    reader, url = Reader(declare(Page, describing.fields())), secrets.token_urlsafe(3000)[:2685]
    Page.objects.create(url=url).delete()
    assert reader.told("id") == [("created", url), ("deleted", url)]


def test_a_field_that_was_not_copied_shows_no_scope_a_later_state(declare):
    def describe(ticket, change):
        return Change(change, {"id": 1, "text": ticket.text}, scopes={"team": [ticket.team_id]})

    old, new = Team.objects.create(), Team.objects.create()
    reader = Reader(
        declare(Ticket, describe, scopes=["team"], fields=["team", "status"]), team=old.pk
    )
    Ticket.objects.create(code="a", team=old, text="old")
    assert reader.told("text") == [("created", "old")]
    Ticket.objects.update(status="moving")
    Ticket.objects.update(team=new, text="new")
    assert reader.told("text") == [("deleted", "old")]


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_record_and_its_related_rows_are_read_at_one_moment(declare):
    old, new = CustomerFactory.create_batch(2)
    meanwhile = []

    @transaction.atomic
    def move():

        Invoice.objects.update(customer=new)
        invoice.lines.create(product=Product.objects.create(name="not for the old scope"))

    def describe(invoice, change):
        if meanwhile:
            in_thread(meanwhile.pop()).result()
        return describing.invoice(invoice, change)

    reader = Reader(declare(Invoice, describe, **describing.INVOICE), customer=old.pk)
    invoice = Invoice.objects.create(customer=old)
    assert reader.told("lines") == [("created", [])]
    meanwhile.append(move)
    Invoice.objects.update(memo="changed")
    assert reader.told("lines") + reader.told("lines") == [("updated", []), ("deleted", [])]


@sqlite_only
def test_a_foreign_key_that_is_no_key_touches_nothing(invoice):
    run("INSERT INTO shop_line (invoice_id, product_id, quantity) VALUES ('', '', 1)")
    run("DELETE FROM shop_line")
    assert invoice.reader.told("lines") == [("updated", [])]


def test_an_update_of_a_record_that_has_gone_with_its_lines_starts_no_epoch(invoice, declare):
    first = declare(Invoice, lambda i, change: Change(change, {"id": i.lines.first().quantity}))
    reader = Reader(first).skip()
    Invoice.objects.update(memo="changed")
    for table in ("shop_line", "shop_invoice_tags", "shop_invoice"):
        run(f"DELETE FROM {table}")
    assert reader.told() == [("deleted",)]


def test_a_model_can_be_tracked_twice_by_one_feed(declare):
    feed = declare(Customer, describing.fields())
    feed.track(Customer)(describing.fields("name"))
    declare(Tag, describing.fields())
    CustomerFactory(name="both")
    assert {name for _, name in Reader(feed).told("name")} == {None, "both"}


INSERT = (
    "INSERT OR {} INTO shop_ticket (id, code, seat, status, text, hours) VALUES ({}, '', '', 0)"
)


@sqlite_only
@pytest.mark.parametrize("recursive", ["off", "on"])
@pytest.mark.parametrize(
    ("statement", "told"),
    [
        (INSERT.format("REPLACE", "1, 'c', ''"), [("deleted", "a"), ("created", "c")]),
        (INSERT.format("REPLACE", "NULL, 'b', ''"), [("deleted", "b"), ("created", "b")]),
        (
            INSERT.format("REPLACE", "9, 'b', 'F1'"),
            [*(("deleted", c) for c in "ab"), ("created", "b")],
        ),
        (INSERT.format("REPLACE", "NULL, 'c', ''"), [("created", "c")]),
        (INSERT.format("IGNORE", "NULL, 'a', ''"), []),
        (
            "UPDATE OR REPLACE shop_ticket SET code = 'a' WHERE id = 2",
            [("deleted", "a"), ("updated", "a")],
        ),
        ("UPDATE OR IGNORE shop_ticket SET code = 'a' WHERE id = 2", []),
    ],
)
def test_rows_that_a_replace_removes_are_deletions(declare, statement, told, recursive):
    reader = Reader(declare(Ticket, describing.fields("code")))
    Ticket.objects.bulk_create([Ticket(1, "a", seat="f1"), Ticket(2, "b")])
    reader.skip()
    run(f"PRAGMA recursive_triggers = {recursive}")
    run(statement)
    run("PRAGMA recursive_triggers = off")
    Ticket.objects.create(code="z")
    assert reader.told("code") == [*told, ("created", "z")]


def test_a_related_write_is_told_although_its_batch_runs_out_of_time(declare, monkeypatch):
    def describe(invoice, change):
        return Change(change, {"id": invoice.pk, "lines": invoice.lines.count()})

    reader = Reader(feed := declare(Invoice, describe, related=["lines"]))
    invoices = [Invoice.objects.create(customer=CustomerFactory()) for _ in range(2)]
    reader.skip()
    Description.objects.all().delete()
    outbox.request(feed.sources[0], [outbox.Request("fill", str(it.pk)) for it in invoices])
    Line.objects.create(invoice=invoices[1], product=Book.objects.create(name="pen"))
    monkeypatch.setattr(driver, "SECONDS", -1)
    assert [lines for _, lines in reader.told("lines")] == [1]
