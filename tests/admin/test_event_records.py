"""The event browser says which record each event is of, and finds a record's events."""

import pytest

from changes.models import Event
from changes.subscriptions.models import FailedDelivery, Subscription
from tests.admin.forms import list_url, listed, words
from tests.changes.conftest import declare, publish  # noqa: F401
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Customer

pytestmark = pytest.mark.django_db

BOTH = ["shop.customer", "shop.order"]


def test_a_record_is_found_as_pages_and_events_spell_it(admin_client, publish):  # noqa: F811
    publish(Customer, "name")
    OrderFactory(pk=71, customer=CustomerFactory(pk=71)), OrderFactory(pk=710)
    page = words(admin_client.get(list_url(Event)))
    assert ("order.created shop.order 71 " in page, "By type" in page) == (True, True)
    uid = Event.objects.get(record_type="shop.order", record_id="71").uid
    for text, types in [
        *((it, BOTH) for it in ("71", '"71"', "'71'", "“71”", '"id": "71",')),
        *((f"shop.order{it}", BOTH[1:]) for it in (" 71", " '71'", '  "71"', ":71", " '71'.")),
        ("shop.Order 71", BOTH[1:]),
        ("shop.RushOrder 71", BOTH[1:]),
        ('"record": {"type": "shop.customer", "id": "71"},', BOTH[:1]),
        (f'"id": "{uid}",', BOTH[1:]),
        ("shop.order 7", []),
        ("shop.nothing 71", []),
    ]:
        found = sorted((it.record_type, it.record_id) for it in listed(admin_client, Event, q=text))
        assert found == [(it, "71") for it in types], text


def test_a_failed_delivery_is_found_by_its_record(admin_client):
    row = {
        "subscription": Subscription.objects.create(id="it", position=0),
        "failures": 1,
        "since": 0,
    }
    failed = [FailedDelivery.objects.create(**row, record_type=it, record_id="7") for it in BOTH]
    assert listed(admin_client, FailedDelivery, q="shop.order '7'") == failed[1:]
