"""Functions under the pool's limit, and beside other writers on SQLite."""

import threading

from django.db import OperationalError, connection, transaction
from rest_framework.permissions import AllowAny

from changes.backends.postgresql.connections import pool
from changes.backends.sqlite import transactions
from changes.feeds import Feed
from changes.log import liveness
from changes.models import Claim
from changes.subscriptions import runner
from changes.subscriptions.leases import Lease
from changes.subscriptions.mirrors import LogPages
from changes.subscriptions.model_destination import ModelDestination
from changes.subscriptions.models import Subscription
from changes.testing import run_subscriptions
from tests.shop.models import Customer, Invoice, Report
from tests.subscriptions.conftest import command, committing, migrate, order, stored, subscribe
from tests.subscriptions.test_functions import note, noted
from tests.support.api import postgres_only, sqlite_only
from tests.support.databases import another_connection
from tests.support.waiting import eventually, in_thread

pytestmark = committing


@postgres_only
def test_functions_that_wait_for_the_network_take_no_connection(feed, start_runner, settings):
    settings.CHANGES_MAX_CONNECTIONS, everyone = 3, threading.Barrier(5)
    for name in "abcde":
        subscribe(feed, name, lambda event: (everyone.wait(30), note(event)))
    start_runner(), order(1)
    eventually(lambda: noted() == ["1"] * 5)


@postgres_only
def test_functions_that_hang_with_a_connection_leave_some_for_the_rest(
    feed, start_runner, settings
):
    settings.CHANGES_MAX_CONNECTIONS, opened = 3, threading.Event()
    for name in "abc":
        subscribe(feed, name, lambda event: (note(event), opened.wait(300)))
    other = subscribe(feed, "other")
    try:
        start_runner(), order(1), eventually(lambda: len(pool.waiting) >= 2)
        order(2), eventually(lambda: other.totals == [1, 2])
    finally:
        opened.set()
    eventually(lambda: sorted(noted()) == [*"111222"])


@postgres_only
def test_a_function_that_began_late_is_still_in_one_transaction(feed, start_runner):
    def fail_once(event):
        assert connection.in_atomic_block
        transaction.on_commit(lambda: committed.append(True))
        with transaction.atomic():
            note(event)
        assert stored("it").failures

    committed = []
    subscribe(feed, action=fail_once), start_runner(), order(1)
    eventually(lambda: committed)
    assert (noted(), committed) == (["1"], [True])


def mirror_an_invoice():
    feed = Feed("shop", snapshot=True, permission_classes=[AllowAny])
    feed.publish(Invoice, ["memo", "customer__name", "lines__quantity"])
    feed.mirror("report", Report), migrate(), run_subscriptions()
    Invoice.objects.create(customer=Customer.objects.create(), memo="a")


def take_over():
    with another_connection() as other:
        other.execute("UPDATE changes_subscription SET holder = 'other'")


@postgres_only
def test_a_function_that_lost_its_lease_before_its_first_query_locks_nothing(feed, start_runner):
    """The new holder has ended all transactions that it could see, and does not look again."""

    def write_late(event):
        take_over()
        try:
            outcomes.append(note(event))
        except OperationalError as error:
            outcomes.append(error)
            raise

    outcomes = []
    subscribe(feed, action=write_late), order(1), start_runner()
    eventually(lambda: outcomes)
    assert "has lost its lease" in str(outcomes[0])


@postgres_only
def test_a_mirror_that_lost_its_lease_does_not_write_to_its_model(monkeypatch):
    def read_late(pages, cursor):
        take_over()
        return read(pages, cursor)

    mirror_an_invoice()
    read = LogPages.read
    monkeypatch.setattr(LogPages, "read", read_late)
    runner.run_once(threading.Event())
    assert (stored("report").holder, Report.objects.count()) == ("other", 0)


@postgres_only
def test_a_repair_goes_on_when_the_mirrors_worker_takes_its_lease(monkeypatch):
    def write_beside_a_worker(destination, records):
        in_thread(Lease.take, Subscription, "report").result()
        write(destination, records)

    mirror_an_invoice(), run_subscriptions(), Report.objects.all().update(memo="wrong")
    write = ModelDestination._write
    monkeypatch.setattr(ModelDestination, "_write", write_beside_a_worker)
    assert command("check", "report", "--repair")["is_repaired"]
    assert Report.objects.get().memo == "a"


@postgres_only
def test_upkeep_adds_no_claim_to_a_dump_that_is_being_loaded():
    """The dump has the same row, so its primary key could not be made."""
    Claim.objects.all().delete()
    with another_connection() as loader:
        loader.execute("SET application_name = 'pg_restore'")
        liveness.record()
        assert not Claim.objects.exists()
        loader.execute("RESET application_name")
    liveness.record()
    assert liveness.is_running()


@sqlite_only
def test_on_sqlite_functions_leave_the_lock_free_between_turns(feed, start_runner, monkeypatch):
    """The pause is the only moment at which this writer tries."""

    def write_in_the_pause(seconds):
        with another_connection() as other:
            other.execute("PRAGMA busy_timeout = 5000")
            other.execute("UPDATE shop_customer SET name = name")
        pauses.append(len(noted()))

    pauses, clock = [], transactions.time.monotonic
    fake = type("Time", (), {"monotonic": clock, "sleep": write_in_the_pause})
    monkeypatch.setattr(transactions, "time", fake)
    monkeypatch.setattr(transactions, "TURN_SECONDS", 0)
    subscribe(feed, action=note, batch=1), order(1, 2, 3), start_runner()
    eventually(lambda: len(noted()) == 3)
    assert {1, 2} <= set(pauses)
