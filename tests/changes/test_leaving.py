"""A record that leaves a scope."""

import pytest

from changes.feeds import Change
from changes.guard import untracked
from tests.changes.reading import Reader
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Order, Page, Ticket

pytestmark = pytest.mark.django_db


def saved(order, **values):
    vars(order).update(values)
    order.save()


@pytest.mark.parametrize("move", [saved, lambda order, **values: Order.objects.update(**values)])
def test_the_old_scope_gets_a_deletion_with_nothing_of_the_new_state(move):
    order, new = OrderFactory(customer__name="old", total=1), CustomerFactory(name="new")
    whole, left, joined = Reader(), Reader(customer=order.customer_id), Reader(customer=new.pk)
    whole.skip(), left.skip()
    order.customer = new
    move(order, customer_id=new.pk, total=2)
    assert left.told("customer", "total") == [("deleted", "old", 1)]
    assert whole.told("customer") == joined.told("customer") == [("updated", "new")]


@pytest.mark.parametrize("is_long", [True, False], ids=["long key", "append_only"])
def test_a_record_with_no_kept_description_leaves_by_its_old_image(declare, is_long):
    def describe(page, change):
        return Change(change, {"id": 1, "site": page.site}, scopes={"site": [page.site]})

    reader = Reader(declare(Page, describe, scopes=["site"], append_only=not is_long), site="old")
    Page.objects.create(url="a" * (2500 if is_long else 5), site="old")
    Page.objects.update(site="new")
    assert reader.told("site") == [("created", "old"), ("deleted", "old")]


def test_a_hidden_record_that_moves_tells_its_old_scope_nothing():
    old = CustomerFactory()
    with untracked():
        Order.objects.bulk_create([Order(customer=old)])
    Order.objects.update(customer=CustomerFactory())
    assert Reader(customer=old.pk).news() == []


def by_words(ticket, change, previous):
    if previous and ticket.status == "quiet":
        return None
    data, audience = {"id": ticket.pk, "text": ticket.text}, ticket.seat or "public"
    return Change(change, data, scopes={"word": ticket.text.split()}, audience=audience)


@pytest.fixture
def words(declare):
    feed = declare(Ticket, by_words, scopes=["word"])
    Ticket.objects.create(code="t", text="a b")
    return [Reader(feed, word=word).skip() for word in "abc"]


def test_a_scope_that_keeps_the_record_gets_just_the_update(words):
    Ticket.objects.update(text="b c")
    told = [[("deleted", "a b")], [("updated", "b c")], [("updated", "b c")]]
    assert [reader.told("text") for reader in words] == told


@pytest.mark.parametrize("unheard", [{"status": "quiet"}, {"seat": "private"}])
def test_a_move_that_readers_are_not_told_of_shows_them_nothing_of_it(words, unheard):
    Ticket.objects.update(text="b c", **unheard)
    assert [reader.told("text") for reader in words] == [[("deleted", "a b")], [], []]
    Ticket.objects.update(text="c", status="open", seat="")
    assert [reader.told("text") for reader in words] == [
        [],
        [("deleted", "a b")],
        [("updated", "c")],
    ]
