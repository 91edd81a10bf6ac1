"""Old writes in a backlog reach only readers who could have seen them, and are merged only then."""

from contextlib import suppress

import pytest

from changes.feeds import Change
from changes.pipeline import later_writes
from tests.changes.holding import held, later
from tests.changes.reading import Reader
from tests.shop.models import Customer, Invoice, Issue, Line, Product

either = pytest.mark.parametrize("related", [[], ["customer", "lines"]], ids=["bare", "declared"])


@pytest.fixture(params=[False, True], ids=["plain", "snapshot"])
def snapshot(request):
    return request.param


def by_parent(it, change):
    data = {"id": it.pk, "memo": it.memo, "lines": it.lines.count()}
    if it.customer.name == "private":
        return None
    return Change(change, data, scopes={"tenant": [it.customer.name]})


def by_own_row(it, change):
    data = {"id": it.pk, "memo": it.memo, "name": it.customer.name, "lines": it.lines.count()}
    return Change(change, data, scopes={"tenant": [it.customer]})


def write(customer, *memos):
    invoice = Invoice.objects.create(customer=customer, memo=memos[0])
    for invoice.memo in memos[1:]:
        invoice.save()
        Line.objects.create(invoice=invoice, product=Product.objects.create())
    return invoice


def memos(reader):
    """In order, without the repeats that related rows' events bring."""
    return list(dict.fromkeys(data["memo"] for _, data in reader.news()))


def warm_up(feed):
    write(Customer.objects.create(name="other"), "seen")
    Reader(feed).skip()


@either
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("names", [("one", "two"), ("private", "two"), ("two", "private", "two")])
def test_a_new_parent_gets_no_old_row(declare, snapshot, related, is_warm, names):
    feed = declare(Invoice, by_parent, scopes=["tenant"], snapshot=snapshot, related=related)
    if is_warm:
        warm_up(feed)
    customer = Customer.objects.create(name=names[0])
    Customer.objects.filter(pk=customer.pk).update(name=names[-2])
    write(customer, "secret", "scrubbed")
    write(customer, "secret").delete()
    Customer.objects.filter(pk=customer.pk).update(name=names[-1])
    assert Reader(feed, tenant="two").told("memo") == [("created", "scrubbed")]


@either
def test_every_write_is_kept_if_its_own_row_decides(declare, snapshot, related):
    feed = declare(Invoice, by_own_row, scopes=["tenant"], snapshot=snapshot, related=related)
    write(Customer.objects.create(), "new", "paid", "shipped")
    Customer.objects.update(name="renamed")
    assert memos(Reader(feed)) == ["new", "paid", "shipped"]


@either
def test_every_write_is_kept_if_only_other_parents_have_changed(declare, snapshot, related):
    feed = declare(Invoice, by_parent, scopes=["tenant"], snapshot=snapshot, related=related)
    warm_up(feed)
    write(Customer.objects.create(name="one"), "new", "paid", "shipped")
    Customer.objects.filter(name="other").update(name="two")
    assert memos(Reader(feed, tenant="one")) == ["new", "paid", "shipped"]


def test_too_many_waiting_writes_to_look_through_count_as_a_change(declare, snapshot, monkeypatch):
    monkeypatch.setattr(later_writes, "MOST_READ", 2)
    warm_up(feed := declare(Invoice, by_parent, scopes=["tenant"], snapshot=snapshot))
    Customer.objects.bulk_create([Customer(), Customer()])
    write(customer := Customer.objects.create(name="one"), "secret", "scrubbed")
    Customer.objects.filter(pk=customer.pk).update(name="two")
    assert memos(Reader(feed, tenant="two")) == ["scrubbed"]


def test_previous_is_not_shown_to_a_new_parent(declare, snapshot):
    def describe(it, change, previous):
        data = {"id": it.pk, "was": previous and previous.memo}
        return Change(change, data, scopes={"tenant": [it.customer.name]})

    feed = declare(Invoice, describe, scopes=["tenant"], snapshot=snapshot)
    write(Customer.objects.create(name="one"), "draft")
    reader = Reader(feed).skip()
    Invoice.objects.update(memo="secret")
    assert reader.told("was") == [("updated", "draft")]
    Invoice.objects.update(memo="scrubbed"), Customer.objects.update(name="two")
    assert [was for _, was in Reader(feed, tenant="two").told("was")] == ["scrubbed"]


def test_a_held_write_is_not_shown_to_a_parent_that_came_meanwhile(declare, snapshot):
    is_down = [False]

    def describe(it, change):
        assert not is_down[0]
        return by_parent(it, change)

    warm_up(feed := declare(Invoice, describe, scopes=["tenant"], snapshot=snapshot))
    is_down[0] = True
    write(Customer.objects.create(name="one"), "secret", "scrubbed")
    Customer.objects.filter(name="one").update(name="two")
    Reader(feed).skip()
    is_down[0] = False
    later(feed)
    assert memos(Reader(feed, tenant="two")) == ["scrubbed"]


def test_a_later_value_of_a_column_that_is_not_copied_goes_to_no_earlier_reader(declare, snapshot):
    def describe(it, change):
        return None if it.views else Change(change, {"id": it.pk, "memo": it.title})

    reader = Reader(declare(Issue, describe, fields=["views"], snapshot=snapshot))
    Issue.objects.create(title="public")
    Issue.objects.update(views=1, title="secret")
    assert "secret" not in memos(reader)


@pytest.mark.parametrize("related", [[], ["tags"]])
def test_a_reader_who_has_lost_the_record_gets_no_newer_child(declare, snapshot, related):
    def describe(it, change):
        data = {"id": it.pk, "memo": [tag.name for tag in it.tags.all()]}
        return Change(change, data, scopes={"tenant": [it.customer_id]})

    feed = declare(Invoice, describe, scopes=["tenant"], snapshot=snapshot, related=related)
    invoice = write(Customer.objects.create(), "first")
    reader = Reader(feed, tenant=invoice.customer_id).skip()
    Invoice.objects.update(memo="second")
    Invoice.objects.update(customer=Customer.objects.create())
    invoice.tags.create(name="secret")
    assert reader.told("memo") == [("deleted", [])]


def test_an_error_that_a_decorator_catches_may_be_what_hides_a_record(declare, snapshot):
    def guarded(it, change):
        if it.customer.name == "private":
            raise PermissionError
        return Change(change, {"id": it.pk, "memo": it.memo})

    def describe(it, change):
        with suppress(PermissionError):
            return guarded(it, change)

    feed = declare(Invoice, describe, snapshot=snapshot, related=["customer"])
    write(Customer.objects.create(name="private"), "secret", "scrubbed")
    Customer.objects.update(name="open")
    assert memos(Reader(feed)) == ["scrubbed"]


@pytest.mark.parametrize(("error", "is_held"), [(ConnectionError, True), (IndexError, False)])
def test_only_an_error_that_newer_rows_can_cause_merges_a_write(declare, error, is_held):
    def describe(it, change):
        if it.memo == "paid":
            raise error
        return Change(change, {"id": it.pk, "memo": it.memo})

    feed = declare(Invoice, describe, related=["lines"])
    write(Customer.objects.create(), "new", "paid", "shipped")
    assert memos(Reader(feed)) == (["new"] if is_held else ["new", "shipped"])
    assert len(held()) == is_held
