import random
import threading
import time
from collections import defaultdict

import pytest
from django.db import transaction

from changes.backends import backend
from changes.recovery import epochs
from tests.changes.reading import ids, payloads, read
from tests.factories import CustomerFactory, OrderFactory
from tests.shop.models import Order
from tests.support.api import postgres_only
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db(transaction=True)


def follow(done, **options):
    events, cursor = [], None
    while True:
        last_round = done.is_set()
        page = read(cursor, **options)
        assert page.expiry is None
        events += payloads(page)
        cursor = page.cursor
        if last_round and not page.has_more:
            return events


def test_sixteen_writers_and_paging_readers_skip_and_repeat_nothing():
    customers = CustomerFactory.create_batch(2)

    def write(seed):
        dice, kept = random.Random(seed), []
        for _ in range(15):
            with transaction.atomic():
                order = OrderFactory(customer=dice.choice(customers))
                with transaction.atomic():
                    OrderFactory(customer=customers[0], total=666)
                    transaction.set_rollback(True)
                # Lets transactions that began later commit sooner.
                time.sleep(dice.random() / 200)
                transaction.set_rollback(undone := dice.random() < 0.2)
            if not undone:
                kept.append(order.pk)
        return kept

    done = threading.Event()
    whole = in_thread(follow, done, limit=7)
    scoped = in_thread(follow, done, limit=3, customer=customers[0])
    try:
        written = [writer.result() for writer in [in_thread(write, seed) for seed in range(16)]]
    finally:
        done.set()

    seen = [payload["data"]["id"] for payload in whole.result()]
    assert sorted(seen) == sorted(pk for kept in written for pk in kept)
    assert all([pk for pk in seen if pk in kept] == kept for kept in written)
    assert whole.result() == payloads(read())
    name = customers[0].name
    assert scoped.result() == [e for e in whole.result() if e["data"]["customer"] == name]


def test_a_records_events_keep_their_order():
    pks = [order.pk for order in OrderFactory.create_batch(2)]

    def add_one():
        for pk in pks * 8:
            with transaction.atomic():
                order = Order.objects.select_for_update().get(pk=pk)
                order.total += 1
                order.save()

    for writer in [in_thread(add_one) for _ in range(6)]:
        writer.result()
    totals = defaultdict(list)
    for payload in payloads(read()):
        totals[payload["data"]["id"]].append(payload["data"]["total"])
    assert totals == {pk: list(range(49)) for pk in pks}


@postgres_only
def test_an_open_transaction_delays_nobody_and_its_event_comes_when_it_commits():
    with transaction.atomic():
        slow = OrderFactory()
        quick = in_thread(OrderFactory).result(timeout=20)
        first = in_thread(read).result(timeout=20)
        assert ids(first) == [quick.pk]
    assert ids(read(first.cursor)) == [slow.pk]


@postgres_only
def test_a_stuck_head_fails_no_writer_or_reader():
    with transaction.atomic():
        epochs.lock_heads()
        order = in_thread(OrderFactory).result(timeout=20)
        page = in_thread(read).result(timeout=20)
        assert (page.events, page.has_more) == ([], True)
    assert ids(read()) == [order.pk]


def test_a_snapshot_holds_up_no_writer_and_does_not_see_it():
    with backend.transactions.snapshot():
        assert not Order.objects.exists()
        in_thread(OrderFactory).result(timeout=20)
        assert not Order.objects.exists()
    assert Order.objects.count() == 1
