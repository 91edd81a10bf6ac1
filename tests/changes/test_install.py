"""What `migrate` and `baseline` do for records that have no event."""

import pytest
from django.core.management import call_command
from django.db.models.signals import pre_migrate

from changes.guard import untracked
from changes.models import Epoch, Head
from changes.tracking import baseline
from tests.changes.reading import history
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.feeds import orders
from tests.shop.models import Order
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db(transaction=True)


def unannounced(count):
    with untracked():
        made = Order.objects.bulk_create(
            OrderFactory.build_batch(count, customer=CustomerFactory())
        )
    return [("order.created", order.pk) for order in made]


def test_the_first_migrate_announces_existing_records_and_later_ones_do_not():
    expected = unannounced(3)
    Head.objects.filter(feed="orders").delete()
    call_command("migrate", verbosity=0)
    unannounced(1)
    call_command("migrate", verbosity=0)
    assert history() == expected
    assert Epoch.objects.count() == 1


def test_racing_baselines_announce_each_record_once(monkeypatch):
    monkeypatch.setattr(baseline, "CHUNK", 10)
    expected = [("order.created", OrderFactory().pk), *unannounced(95)]
    runs = [in_thread(lambda: list(baseline.baseline(orders))) for _ in range(3)]
    assert sum(added for run in runs for _, added in run.result()) == 95
    assert history() == expected


def test_a_migration_that_rewrites_tracked_rows_tells_readers_even_if_a_later_one_fails():
    OrderFactory()

    def migrations(**kwargs):
        Order.objects.update(total=1)
        raise RuntimeError

    pre_migrate.connect(migrations, sender=Order._meta.app_config)
    try:
        with pytest.raises(RuntimeError):
            call_command("migrate", verbosity=0)
    finally:
        pre_migrate.disconnect(migrations, sender=Order._meta.app_config)
    for _ in range(2):
        call_command("migrate", verbosity=0)
    assert (Order.objects.get().total, Epoch.objects.count()) == (1, 2)
    assert "shop.order" in Epoch.objects.latest().reason
