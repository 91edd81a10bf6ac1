"""The real runner on threads, with functions that hang, fail and lose their leases."""

import math
import threading
import time
from contextlib import nullcontext

import pytest
from django.core.management import CommandError
from django.db import OperationalError, connection, connections, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from rest_framework.permissions import AllowAny

from changes import scheduler
from changes.feeds import Change, Feed
from changes.subscriptions import leases, runner
from changes.subscriptions.models import STALLED, Subscription
from changes.testing import run_subscriptions
from changes.utils import sql
from changes.utils.times import SECOND
from tests.shop.models import Customer, Invoice, Tag
from tests.subscriptions.conftest import (
    command,
    committing,
    listed,
    order,
    rotate,
    running,
    stored,
    subscribe,
)
from tests.subscriptions.test_functions import fail_at, note, noted
from tests.support.api import postgres_only
from tests.support.environment import POSTGRES_URL
from tests.support.waiting import blocked_on_a_lock, eventually, in_thread

pytestmark = committing


def test_a_hanging_and_a_failing_function_delay_no_other_and_no_writer(feed, start_runner, gate):
    def slow(event):
        Customer.objects.count(), gate(), note(event)

    subscribe(feed, "slow", slow), subscribe(feed, "failing", lambda event: 1 / 0)
    good = subscribe(feed, "good")
    start_runner(), order(1), gate.wait()
    # On SQLite, these would wait for the write lock if `slow` had it.
    order(2), eventually(lambda: good.totals == [1, 2] and stored("failing").failures)
    # And after them, its own write would fail if its read had begun a transaction.
    gate.open(), eventually(lambda: noted() == ["1", "2"])
    assert stored("slow").last_error == ""


@pytest.mark.skipif(bool(POSTGRES_URL), reason="needs SQLite")
@pytest.mark.parametrize("savepoint", [True, False])
def test_on_sqlite_an_inner_atomic_reads_under_the_write_lock(feed, savepoint):
    has_begun = []

    def action(event):
        for block in (nullcontext(), transaction.atomic(savepoint=savepoint)):
            with block:
                Customer.objects.count(), has_begun.append(connection.connection.in_transaction)

    subscribe(feed, action=action), order(1), run_subscriptions()
    assert has_begun == [False, True]


def test_a_function_that_hangs_does_not_hold_up_a_stop(feed, gate):
    subscribe(feed, action=gate), order(1)
    with running():
        gate.wait()
    [thread] = [it for it in threading.enumerate() if it.name == "subscription it"]
    assert thread.daemon
    gate.open(), thread.join(30)


def test_a_long_call_keeps_its_lease_from_a_second_worker(feed, start_runner, gate):
    consumer = subscribe(feed, action=gate)
    start_runner(), order(1), gate.wait()
    first = stored("it")
    Subscription.objects.update(held_at=first.held_at - 2 * leases.LEASE)
    eventually(lambda: stored("it").held_at >= first.held_at)
    assert leases.Lease.take(Subscription, "it") is None
    assert (stored("it").holder, consumer.totals) == (first.holder, [])
    gate.open(), eventually(lambda: stored("it").position > first.position)
    assert consumer.totals == [1]


def test_a_worker_that_lost_its_lease_in_mid_call_commits_nothing(feed, start_runner, gate, caplog):
    """PostgreSQL refuses its first query. On SQLite the call ends, and is rolled back."""

    def act(event):
        gate(), called.append(event["data"]["total"])
        try:
            note(event)
        except OperationalError as error:
            refusals.append(error)
            raise

    called, refusals = [], []
    subscribe(feed, action=act), start_runner(), order(1), gate.wait()
    Subscription.objects.update(holder="")
    eventually(noted), gate.open()
    eventually(lambda: "lost its lease" in f"{caplog.text} {refusals}")
    order(2), eventually(lambda: "2" in noted())
    assert (noted(), called) == (["1", "2"], [1, 1, 2])


def test_two_workers_count_each_event_once_through_a_new_epoch(feed, start_runner):
    tally = Customer.objects.create(name="")

    def count(event):
        if event["event_type"] == "feed.resync":
            Customer.objects.filter(name__startswith="saw ").delete()
        else:
            note(event)

    subscribe(feed, action=count, batch=3)
    start_runner(), start_runner()
    for total in range(40):
        order(total, customer=tally)
        if total == 20:
            rotate()
    eventually(lambda: "39" in noted() and not listed("it")["resync_because"])
    assert noted() == [*map(str, range(40))]


def test_a_stall_shows_and_resume_gives_the_call_up(feed, start_runner, gate, monkeypatch):
    monkeypatch.setattr(leases, "STALL_SECONDS", 0.1)
    subscribe(feed, action=lambda event: (gate(), note(event)))
    start_runner(), order(1), gate.wait()
    eventually(lambda: listed("it")["last_error"] == STALLED)
    assert listed("it")["state"] == "failing"
    with pytest.raises(CommandError, match="hangs"):
        command("skip", "it")
    monkeypatch.setattr(leases, "STALL_SECONDS", 60)
    command("resume", "it")
    eventually(lambda: noted() == ["1"] and listed("it")["state"] == "active")


def test_a_failing_function_is_retried_by_itself(feed, start_runner):
    consumer = subscribe(feed, action=fail_at(1))
    start_runner(), order(1), eventually(lambda: stored("it").failures)
    consumer.action = note
    eventually(lambda: noted() == ["1"] and not stored("it").failures)


@postgres_only
def test_renewals_fail_no_function_under_repeatable_read(feed, start_runner, gate, monkeypatch):
    def begin_as_projects_may(database, autocommit):
        if not autocommit:
            database.connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")

    monkeypatch.setattr(type(connections["default"]), "_set_autocommit", begin_as_projects_may)
    subscribe(feed, action=lambda event: (note(event), gate()))
    start_runner(), order(1), gate.wait()
    held_at = stored("it").held_at
    eventually(lambda: stored("it").held_at > held_at), gate.open()
    eventually(noted)
    assert stored("it").last_error == ""


@postgres_only
def test_a_function_whose_connection_is_cut_is_retried(feed, start_runner):
    cuts = iter(["SELECT pg_terminate_backend(pg_backend_pid())"])
    subscribe(feed, action=lambda event: (note(event), sql.run(next(cuts, "SELECT 1"))))
    start_runner(), order(1)
    assert eventually(noted) == ["1"]
    assert stored("it").last_error.startswith("OperationalError")


def test_run_once_runs_those_named_and_exits_1_for_a_failure(feed, monkeypatch):
    monkeypatch.setattr(leases, "LEASE", SECOND // 2)
    good, bad = subscribe(feed, "good"), subscribe(feed, "bad", fail_at(1))
    order(1)
    Subscription.objects.update(holder="killed", held_at=sql.clock())
    [shown] = command("run", "good", "--once")["subscriptions"]
    assert (good.totals, shown["lag_events"], stored("bad").failures) == ([1], 0, 0)
    with pytest.raises(CommandError, match="Failing: bad"):
        command("run", "--once")
    bad.action = None
    Subscription.objects.filter(pk="bad").update(retry_at=F("retry_at") + 600 * SECOND)
    with pytest.raises(CommandError, match="Failing: bad"):
        command("run", "--once")
    command("run", "bad", "--once")
    assert bad.totals == [1]


def test_a_quiet_feed_costs_one_statement_a_look_and_no_write(feed, django_assert_num_queries):
    subscribe(feed), subscribe(feed, "other", scope={"customer": 0})
    idle = runner.Runner(threading.Event(), ())
    idle.database.end(), Subscription.objects.update(held_at=sql.clock())
    with CaptureQueriesContext(connection) as queries:
        assert idle.find_due([], must_scan=True) == []
    assert [it for it in queries if "UPDATE" in it["sql"]] == []
    idle.look_at = math.inf
    with django_assert_num_queries(1):
        assert idle.find_due(["a busy one"], must_scan=False) == []
    order(1)
    # A scan does not wait for a slow batch, so it may take a second look.
    assert eventually(lambda: idle.find_due([], must_scan=False)) == [stored("it")]
    for thread in idle.numbering.threads.values():
        thread.end(), thread.join(30)


@postgres_only
def test_a_function_whose_commit_waits_for_a_lock_delays_no_other(feed, start_runner, gate):
    bob = Customer.objects.create(name="Bob")
    subscribe(feed, "invoices", lambda event: Invoice.objects.create(customer=bob))
    other = subscribe(feed, "other")

    @transaction.atomic
    def hold():
        sql.run("SET LOCAL idle_in_transaction_session_timeout = 0")
        Customer.objects.select_for_update().get(pk=bob.pk)
        gate()

    held = in_thread(hold)
    gate.wait(), start_runner(), order(1), eventually(blocked_on_a_lock)
    try:
        for total in range(2, 12):
            order(total), eventually(lambda: total in other.totals)  # noqa: B023
    finally:
        gate.open(), held.result()


def test_a_feed_whose_function_hangs_delays_no_subscription_of_another(
    feed, start_runner, gate, monkeypatch
):
    monkeypatch.setattr("changes.pipeline.timeouts.SECONDS", 300)
    tags = Feed("tags", permission_classes=[AllowAny])
    tags.track(Tag)(lambda tag, change: gate() or Change("tag"))
    slow, other = subscribe(tags, "slow"), subscribe(feed, "other")
    start_runner(), Tag.objects.create(), gate.wait()
    try:
        order(1), eventually(lambda: other.events)
    finally:
        gate.open()
    eventually(lambda: slow.events)


def test_a_job_that_was_stopped_can_be_waited_for(transactional_db):
    stop, began, ended = threading.Event(), threading.Event(), []

    def job():
        began.set(), stop.wait(30), time.sleep(0.2), ended.append(True)

    scheduler.repeat(0.1, job, stop), began.wait(30), stop.set()
    scheduler.wait_for_stopped(30)
    assert ended
