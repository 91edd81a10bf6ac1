"""Forgetting a record erases its name from the log of Django's admin."""

import io
import json
from datetime import timedelta

import pytest
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.utils import timezone

from changes.feeds import Change
from changes.log import numbering
from changes.models import Event, TakeBack
from changes.recovery import takebacks
from changes.recovery.journal import Entry
from tests.admin.forms import Form, verb_url, words
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.feeds import orders
from tests.shop.models import Customer, GiftOrder, Order, RushOrder

pytestmark = pytest.mark.django_db

NAME = "Анна Secret"


@pytest.fixture
def log(admin_user):
    def log(model, key, name=NAME, message="", **more):
        kind = ContentType.objects.get_for_model(model, for_concrete_model=False)
        text = message if isinstance(message, str) else json.dumps(message)
        values = {"object_id": key, "object_repr": name, "change_message": text, **more}
        LogEntry.objects.create(user=admin_user, content_type=kind, action_flag=CHANGE, **values)

    return log


def logged():
    entries = LogEntry.objects.exclude(content_type__app_label="changes").order_by("pk")
    return [(it.object_repr, it.get_change_message()) for it in entries]


def inline(name):
    return {"added": {"name": "order", "object": name}}


@pytest.mark.parametrize("way", ["method", "command", "admin"])
def test_every_way_of_forgetting_erases_the_name_and_no_other(admin_client, log, way):
    OrderFactory(pk=7).delete(), numbering.number_all(orders)
    log(Order, 7, message=[{"changed": {"fields": ["Total"]}}, inline("a line's text")])
    log(RushOrder, 7, "An earlier name", f"Sent to {NAME}")
    log(GiftOrder, 7, message=[{"own": {"to": NAME}}])
    log(Customer, 7, "Its parent", [inline(NAME), inline("kept")])
    log(Order, 70, "Another order", "Kept")
    if way == "method":
        orders.forget(Order, 7)
    elif way == "command":
        call_command("forget", "orders", "shop.Order", "7", stdout=io.StringIO())
    else:
        form = Form(admin_client, verb_url(Event.objects.filter(feed="orders")[0], "forget"))
        assert "Names are erased from 4 actions" in form.text
        form.submit()
    assert logged() == [
        ("(erased)", "Changed Total. Added order “(erased)”."),
        ("(erased)", ""),
        ("(erased)", ""),
        ("Its parent", "Added order “(erased)”. Added order “kept”."),
        ("Another order", "Kept"),
    ]
    assert NAME not in words(admin_client.get("/admin/"))


def test_with_another_key_a_deleted_record_may_be_any_deleted_row(declare, log):
    def describe(customer, change):
        return Change(change, audience="private")

    feed = declare(Customer, describe, key="name")
    hidden, deleted, kept = customers = [CustomerFactory(name=it) for it in "abc"]
    for it in customers:
        log(Customer, it.pk, it.name)
    deleted.delete()
    feed.forget(Customer, hidden.name)
    assert [name for name, _ in logged()] == ["(erased)", "b", "c"]
    feed.forget(Customer, "b")
    assert [name for name, _ in logged()] == ["(erased)", "(erased)", kept.name]


@pytest.mark.parametrize("use_tz", [True, False])
def test_it_is_erased_again_after_a_restore_and_a_later_name_stays(log, settings, use_tz):
    settings.TIME_ZONE, settings.USE_TZ = "Asia/Tokyo", use_tz
    orders.forget(Order, 7)
    lost = list(map(Entry.of, TakeBack.objects.all()))
    TakeBack.objects.all().delete()
    log(Order, 7, action_time=timezone.now() - timedelta(minutes=1))
    log(Order, 7, "A new order", action_time=timezone.now() + timedelta(minutes=1))
    takebacks.carry_over(lost)
    assert logged() == [("(erased)", ""), ("A new order", "")]
