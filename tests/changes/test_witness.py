from datetime import timedelta

import pytest
from django.db import transaction

from changes.log import pruning
from changes.log.numbering import number_all
from changes.models import Epoch, Event, Head
from changes.recovery import epochs, witness
from changes.recovery.sightings import Sighting
from tests.factories import OrderFactory
from tests.shop.feeds import orders
from tests.support.api import postgres_only
from tests.support.waiting import blocked_on_a_lock, eventually, in_thread

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def folder(settings, tmp_path):
    settings.CHANGES_STATE_DIR = tmp_path
    OrderFactory()
    number_all(orders)
    witness.check()
    return tmp_path


def epochs_after_checking():
    witness.check()
    witness.check()
    return Epoch.objects.count()


def test_another_event_at_the_saved_position_is_a_restore():
    Event.objects.update(uid="evt_other")
    assert epochs_after_checking() == 2


def test_new_positions_lie_above_the_saved_one():
    head = Head.objects.get(feed="orders").position
    Event.objects.all().delete()
    Head.objects.update(position=0)
    witness.check()
    assert Head.objects.get(feed="orders").reserved >= head


def test_a_lost_rotation_is_a_restore_even_with_no_lost_event_and_a_clock_that_went_back():
    lost = epochs.rotate(by="test", reason="leak")
    Epoch.objects.filter(pk=lost.pk).update(started_at=lost.started_at + timedelta(hours=1))
    witness.check()
    Epoch.objects.filter(pk=lost.pk).delete()
    assert epochs_after_checking() == 2
    assert Epoch.objects.latest().started_at > lost.started_at + timedelta(hours=1)


@postgres_only
def test_hosts_that_each_notice_the_restore_rotate_once(folder):
    saved = Sighting.loads((file := next(folder.glob("*.json"))).read_bytes())
    Event.objects.all().delete()
    Head.objects.update(position=0)
    Head.objects.update(reserved=saved.positions["orders"])
    with transaction.atomic():
        witness._recover(file.stem, [saved])
        other_host = in_thread(witness._recover, file.stem, [saved])
        eventually(lambda: other_host.done() or blocked_on_a_lock())
    other_host.result()
    assert Epoch.objects.count() == 2


def test_pruning_and_an_operators_rotation_are_not_restores(monkeypatch):
    monkeypatch.setattr(orders, "retention", timedelta(microseconds=1))
    eventually(pruning.prune_all)
    assert epochs_after_checking() == 1
    epochs.rotate(by="test", reason="drill")
    assert epochs_after_checking() == 2


def test_a_damaged_record_of_the_past_counts_as_a_restore(folder):
    next(folder.glob("*.json")).write_text("{")
    assert epochs_after_checking() == 2


def test_a_slow_check_does_not_replace_a_newer_sighting(monkeypatch):
    def unreachable(store, origin):
        return witness.Saved(origin)

    def slow(store, origin):
        monkeypatch.setattr(witness, "_load", unreachable)
        head = Head.objects.values().get(feed="orders")
        OrderFactory(), number_all(orders), witness.check()
        Event.objects.filter(feed="orders", position__gt=head["position"]).delete()
        Head.objects.filter(feed="orders").update(**head)
        return unreachable(store, origin)

    monkeypatch.setattr(witness, "_load", slow)
    assert epochs_after_checking() == 2
