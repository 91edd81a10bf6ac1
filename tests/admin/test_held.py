import pytest
from rest_framework.permissions import AllowAny

from changes import install
from changes.admin.held import HeldRecordAdmin
from changes.feeds import Change, Feed, registry
from changes.log import audits, numbering
from changes.models import HeldRecord, Rewrite
from changes.monitoring.prometheus import Collector
from changes.subscriptions.models import FailedDelivery
from tests.admin.forms import list_url, listed, page_url, verb_url, words
from tests.changes.conftest import declare  # noqa: F401
from tests.changes.reading import history
from tests.factories import CustomerFactory, OrderFactory, StaffFactory
from tests.shop.feeds import orders
from tests.shop.models import Customer, Order

pytestmark = pytest.mark.django_db


@pytest.fixture
def bad():
    made = OrderFactory.create_batch(3, total=-1)
    numbering.number_all(orders)
    return made


def test_held_records_and_repairs_are_on_the_status_page_and_in_the_metrics(bad, admin_client):
    Rewrite.note("shop.order", "orders")
    Rewrite.objects.update(compared=12_000)
    text = words(admin_client.get("/admin/"))
    assert "Held records 3 Show them" in text
    assert f"shop.order '{bad[0].pk}' ValueError('A total cannot be negative.')" in text
    assert "Repair of shop.order 12,000 records compared" in text
    samples = {
        (s.name, *s.labels.values()): s.value for f in Collector().collect() for s in f.samples
    }
    assert [samples["feedsite_held_records", feed] for feed in ("orders", "notes")] == [3, 0]
    assert (samples["feedsite_repairs", "orders"], samples["feedsite_backlog", "orders"]) == (1, 0)


def test_audits_and_noticed_reads_are_on_the_status_page(admin_client, monkeypatch):
    feed = Feed("copied", snapshot=True, permission_classes=[AllowAny])
    monkeypatch.setitem(registry, feed.name, registry.pop(feed.name))
    link = ["first"]
    feed.track(Order)(lambda it, change: Change(change, {"<b>": link[0], "to": it.customer.name}))
    OrderFactory.create_batch(3), install.after_migrate("default")
    text = words(admin_client.get("/admin/"))
    assert "Last audit None has ended yet Next audit Waits for upkeep" in text
    assert 'reads more than it declares. Add related=["customer"]' in text
    link[0] = "second"
    audits.step(feed, 2)
    assert "Next audit 2 records compared so far" in words(admin_client.get("/admin/"))
    while audits.step(feed, 2):
        pass
    page = admin_client.get("/admin/")
    assert "It corrected 3 of 3 records. Keys that differed:" in words(page)
    assert "<code>&lt;b&gt;</code>" in page.text


def test_the_list_pages_and_searches(bad, admin_client, monkeypatch):
    monkeypatch.setattr(HeldRecordAdmin, "list_per_page", 2)
    url = list_url(HeldRecord)
    first = admin_client.get(url, {"feed": "orders", "q": "negative"}).context["cl"]
    second = admin_client.get(url + first.older_url).context["cl"]
    found = [int(held.row_id) for held in (*first.result_list, *second.result_list)]
    assert sorted(found) == [order.pk for order in bad]
    assert "A total cannot be negative" in words(admin_client.get(url))
    assert "Held writes 1" in words(admin_client.get(page_url(first.result_list[0])))


def test_retry_now_makes_just_those_records_due(bad, do, monkeypatch):
    monkeypatch.setattr(Order, "total", property(lambda it: 1, lambda it, value: None))
    HeldRecord.objects.update(retry_at=HeldRecord.objects.first().since + 200 * 10**6)
    assert "1 record will be retried" in do([HeldRecord.objects.get(row_id=bad[1].pk)], "retry")
    assert history() == [("order.created", bad[1].pk)]
    assert "2 records will be retried" in do(HeldRecord, "retry_all")
    assert (len(history()), HeldRecord.objects.count()) == (3, 0)


def test_a_record_that_is_no_longer_held_says_so(bad, admin_client, do, monkeypatch):
    held, other = (HeldRecord.objects.get(row_id=it.pk) for it in bad[:2])
    events = f'href="/admin/changes/event/?feed=orders&amp;q=shop.order+{bad[0].pk}"'
    assert events in admin_client.get(page_url(held)).text
    monkeypatch.setattr(Order, "total", property(lambda it: 1, lambda it, value: None))
    do(held, "retry"), do(HeldRecord, "retry_all"), history()
    for url in (page_url(held), verb_url(held, "retry"), f"{list_url(held)}{held.pk}/history/"):
        page = admin_client.get(url)
        assert ("No longer held" in words(page), events in page.text) == (True, True)
    for url in (page_url(other), verb_url([held, other], "give_up")):
        assert "No longer held" in words(admin_client.get(url))
    assert admin_client.get(f"{list_url(held)}x/change/").status_code == 404
    assert "No longer failing" in words(admin_client.get(page_url(FailedDelivery(pk=7))))
    admin_client.force_login(StaffFactory())
    assert admin_client.get(page_url(held)).status_code == 403


def test_a_held_record_is_found_by_its_name(bad, admin_client):
    held = HeldRecord.objects.get(row_id=bad[1].pk)
    assert listed(admin_client, HeldRecord, q=str(held)) == [held]


class Unruly(Exception):
    def __repr__(self):
        return "да\0\ud800\n\u202e"


@pytest.mark.parametrize(
    ("error", "shown"),
    [(ValueError("да 注文"), "ValueError('да 注文')"), (Unruly(), r"да\x00\ud800\n\u202e")],
)
def test_an_error_keeps_its_letters_and_no_control_character(admin_client, declare, error, shown):  # noqa: F811
    def describe(customer, change):
        raise error

    feed = declare(Customer, describe, snapshot=True)
    CustomerFactory(), numbering.number_all(feed)
    for url in ("/admin/", list_url(HeldRecord), page_url(HeldRecord.objects.get())):
        assert shown in words(admin_client.get(url))


def test_giving_up_needs_the_right_to_rotate_an_epoch(bad, client):
    for more, status in [([], 403), (["rotate_epoch"], 200)]:
        client.force_login(StaffFactory(permissions=["change_heldrecord", *more]))
        assert client.get(verb_url(HeldRecord, "give_up_all")).status_code == status
        assert client.get(verb_url(HeldRecord.objects.first(), "give_up")).status_code == status
