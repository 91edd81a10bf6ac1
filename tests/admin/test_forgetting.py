import pytest
from django.contrib.auth.models import Permission

from changes.log import numbering
from changes.models import Event
from tests.admin.forms import Form, page_url, verb_url, words
from tests.changes.reading import payloads, read
from tests.factories import OrderFactory, StaffFactory
from tests.shop.feeds import orders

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


def test_a_visible_record_is_refused_and_nothing_unseen_is_erased(admin_client, order):
    form = Form(admin_client, verb_url(order.event, "forget"))
    assert "This would be refused. Readers can still see" in form.text
    assert "Delete it or hide it first" in form.submit()
    order.delete()
    assert "Nothing has been done yet" in form.submit()
    assert "private name" in str(payloads(read()))
    assert "Erased 2 events" in form.submit()


def test_it_needs_its_own_permission(client, order):
    staff = StaffFactory()
    staff.user_permissions.add(Permission.objects.get(codename="view_event"))
    client.force_login(staff)
    assert "Forget its record" not in words(client.get(page_url(order.event)))
    assert client.get(verb_url(order.event, "forget")).status_code == 403
    staff.user_permissions.add(Permission.objects.get(codename="forget_record"))
    assert client.get(verb_url(order.event, "forget")).status_code == 200
