import pytest
from django.contrib.auth.models import Permission

from changes.log import numbering
from changes.models import Event
from tests.admin.forms import Form, page_url, verb_url, words
from tests.changes.reading import payloads, read
from tests.factories import OrderFactory, StaffFactory
from tests.shop.feeds import orders
from tests.support.api import read_all

pytestmark = pytest.mark.django_db


@pytest.fixture
def order():
    order = OrderFactory(customer__name="private name")
    numbering.number_all(orders)
    order.event = Event.objects.get(feed="orders")
    return order


def test_the_preview_counts_the_events_and_the_verb_erases_them(admin_client, order):
    OrderFactory(customer__name="kept")
    id = order.pk
    order.delete()
    assert "Forget its record" in words(admin_client.get(page_url(order.event)))
    form = Form(admin_client, verb_url(order.event, "forget"))
    assert "order.created public 1 order.deleted public 1" in form.text
    said = form.submit()
    assert f"Erased 2 events of shop.order '{id}'." in said
    assert "private name" not in said
    assert [event["data"].get("customer") for event in payloads(read())] == [None, "kept", None]


def assert_not_offered(client, event, why):
    page = client.get(page_url(event))
    assert (why in words(page), "/do/forget/" in page.text) == (True, False)
    form = Form(client, verb_url(event, "forget"))
    assert (why in form.text, 'class="verb"' in form.response.text) == (True, False)


def test_it_is_not_offered_where_it_would_be_refused(admin_client, order, alice):
    assert_not_offered(admin_client, order.event, "Delete it or hide it first")
    alice.withdraw(alice.post()), read_all()
    assert_not_offered(admin_client, Event.objects.filter(feed="notes")[0], "no event without data")
    order.event.feed = "gone"
    order.event.save()
    assert_not_offered(admin_client, order.event, "The feed gone is no longer declared")


def test_nothing_unseen_is_erased(admin_client, order):
    id = order.pk
    order.delete()
    form = Form(admin_client, verb_url(order.event, "forget"))
    again = OrderFactory(pk=id)
    assert "Delete it or hide it first" in form.submit()
    again.delete()
    assert "Nothing has been done yet" in form.submit()
    assert "private name" in str(payloads(read()))
    assert "Erased 4 events" in form.submit()


def test_a_second_forget_counts_only_what_is_left(admin_client, order, do):
    id = order.pk
    order.delete()
    do(order.event, "forget")
    assert_not_offered(admin_client, order.event, "has been forgotten, and nothing is left")
    OrderFactory(pk=id).delete()
    form = Form(admin_client, verb_url(order.event, "forget"))
    assert "order.created public 1 order.deleted public 1" in form.text
    assert "Erased 2 events" in form.submit()


def test_it_needs_its_own_permission(client, order):
    staff = StaffFactory()
    staff.user_permissions.add(Permission.objects.get(codename="view_event"))
    client.force_login(staff)
    assert "Forget its record" not in words(client.get(page_url(order.event)))
    assert client.get(verb_url(order.event, "forget")).status_code == 403
    staff.user_permissions.add(Permission.objects.get(codename="forget_record"))
    assert client.get(verb_url(order.event, "forget")).status_code == 200
