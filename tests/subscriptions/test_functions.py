"""What a function gets, and what becomes of its writes. All of it inside a test's transaction."""

from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import IntegrityError, transaction
from django.utils import timezone, translation
from rest_framework.permissions import AllowAny
from rest_framework.test import APIRequestFactory

from changes import testing
from changes.client import exact_json
from changes.errors import Refusal
from changes.feeds import Change, Feed
from changes.log import numbering
from changes.subscriptions import foreground
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import Subscription
from changes.testing import run_subscriptions
from changes.utils.times import SECOND
from tests.shop.feeds import orders
from tests.shop.models import Customer, Order
from tests.subscriptions.conftest import (
    Consumer,
    command,
    committing,
    listed,
    migrate,
    order,
    rotate,
    stored,
    subscribe,
    totals,
)


def note(event):
    Customer.objects.create(name=f"saw {totals([event])[0]}")


def noted():
    names = Customer.objects.filter(name__startswith="saw ").order_by("pk").values_list("name")
    return [name.removeprefix("saw ") for (name,) in names]


def fail_at(*bad):
    def action(event):
        note(event)
        if totals([event])[0] in bad:
            raise ValueError(f"Bad total {totals([event])[0]}")

    return action


def fails(*names):
    with pytest.raises(ValueError, match="Bad total"):
        run_subscriptions(*names)


@pytest.mark.parametrize(
    ("start", "expected"), [("now", [4]), ("start", [1, 2, 3, 2, 4]), ("snapshot", [3, 4])]
)
def test_it_begins_at_the_migrate_that_first_sees_it(feed, start, expected):
    first, second = order(1), order(2)
    Order.objects.filter(pk=first.pk).update(total=3), second.delete()
    consumer = subscribe(feed, start=start)
    order(4), run_subscriptions()
    assert consumer.totals == expected


def test_now_is_after_a_backlog_of_any_length(feed, monkeypatch):
    monkeypatch.setattr(numbering, "BATCH", 3)
    feed.subscribe("it")(consumer := Consumer())
    order(1, 2, 3, 4, 5), run_subscriptions()
    order(*range(10, 17)), command("restart", "it", "--from", "now"), order(9), run_subscriptions()
    assert consumer.totals == [9]


def test_events_come_in_order_in_batches_and_as_an_http_reader_gets_them(db):
    feed = Feed("numbers", permission_classes=[AllowAny])
    feed.track(Order)(lambda it, change: Change("n", data={"total": 10**30 + it.total}))
    consumer = subscribe(feed, batch=2)
    order(1, 2, 3, 4, 5), run_subscriptions(), run_subscriptions()
    page = feed.as_view()(APIRequestFactory().get("/")).render().content.decode()
    assert [it.pop("context").keys() - {"transaction"} for it in consumer.events] == [set()] * 5
    assert consumer.events == exact_json.loads(page)["events"] == testing.events(feed)
    assert consumer.totals == [10**30 + n for n in range(1, 6)]
    assert [*map(len, consumer.batches)] == [2, 2, 1]


def test_a_scope_gets_only_its_own(feed):
    bob = Customer.objects.create(name="Bob")
    consumer = subscribe(feed, scope={"customer": bob.pk})
    order(1), order(2, customer=bob), order(3), run_subscriptions()
    assert consumer.totals == totals(testing.events("sales", customer=bob.pk)) == [2]
    with pytest.raises(Refusal, match="Choose from: customer"):
        testing.events(feed, colour="red")


def test_it_sees_the_default_language_and_time_zone(feed, settings):
    seen = []
    now = lambda: (translation.get_language(), timezone.get_current_timezone_name())  # noqa: E731
    subscribe(feed, action=lambda event: seen.append(now()))
    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        order(1), run_subscriptions()
    assert seen == [(settings.LANGUAGE_CODE, settings.TIME_ZONE)]


def test_a_failure_undoes_the_batch_and_backs_off(feed):
    consumer, other = subscribe(feed, action=fail_at(2)), subscribe(feed, "other")
    order(1, 2, 3)
    for longest in (1, 2, 4):
        fails()
        row = stored("it")
        assert 0.75 * longest < (row.retry_at - row.last_error_at) / SECOND <= longest
    assert (noted(), other.totals) == (["1"], [1, 2, 3])
    it = listed("it")
    assert (it["state"], it["lag_events"], it["failures"]) == ("failing", 2, 3)
    assert it["last_error"] == "ValueError: 'Bad total 2'"
    assert it["failing_event"]["id"] == testing.events(feed)[1]["id"]
    consumer.action = note
    run_subscriptions()
    assert (noted(), listed("it")["state"]) == (["1", "2", "3"], "active")


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), OSError("\0 \ud800\n")])
def test_any_exception_is_a_failure(feed, error, caplog):
    # pytest-xdist cannot report a log that holds a lone surrogate.
    caplog.set_level("ERROR", "changes.subscriptions.leases")

    def action(event):
        raise error

    subscribe(feed, action=action), order(1)
    assert foreground.work(stored("it"), lambda worker: worker.run()).__cause__ is error
    assert stored("it").last_error.startswith(type(error).__name__)


def test_skip_passes_exactly_the_one_event_that_fails(feed, caplog):
    subscribe(feed, action=fail_at(3, 5))
    order(1, 2, 3, 4, 5)
    with pytest.raises(CommandError, match="not failing"):
        command("skip", "it")
    fails(), command("pause", "it")
    answer, third = command("skip", "it"), testing.events(feed)[2]["id"]
    assert (noted(), answer["skipped_now"], answer["lag_events"]) == (["1", "2"], [third], 2)
    [record] = listed("it")["skipped"]
    assert (record["event"], record["error"]) == (third, "ValueError")
    assert ("command line" in record["by"], f"skips ['{third}']" in caplog.text) == (True, True)
    command("resume", "it"), fails(), command("skip", "it"), run_subscriptions()
    assert (noted(), len(listed("it")["skipped"])) == (["1", "2", "4"], 2)


def test_skip_passes_nothing_that_works_by_then(feed):
    consumer = subscribe(feed, action=fail_at(2), batch=2)
    order(1, 2, 3), fails()
    consumer.action = note
    answer = command("skip", "it")
    assert (answer["skipped_now"], answer["state"], noted()) == ([], "active", ["1", "2", "3"])


def test_skip_names_a_record_of_the_snapshot_and_refuses_an_order_to_resync(feed):
    order(1, 2, 3)
    subscribe(feed, action=fail_at(2, "feed.resync"), start="snapshot")
    fails()
    assert command("skip", "it")["skipped_now"] == [testing.events(feed)[1]["id"]]
    run_subscriptions(), rotate(), fails()
    with pytest.raises(CommandError, match="never skipped"):
        command("skip", "it")
    assert (noted(), listed("it")["lag_events"]) == (["1", "3"], 3)


def test_after_a_410_it_gets_one_resync_and_then_the_snapshot_or_the_head(feed):
    with_snapshot, without = subscribe(feed), subscribe(orders, "plain")
    order(1), run_subscriptions(), order(2).delete(), order(3), rotate()
    assert (listed("it")["lag_events"], "epoch" in listed("it")["resync_because"]) == (5, True)
    run_subscriptions(), order(4), run_subscriptions()
    assert with_snapshot.totals == [1, 2, 2, 3, "feed.resync", 1, 3, 4]
    assert without.totals[-3:] == [3, "feed.resync", 4]
    [resync] = with_snapshot.batches[2]
    assert resync.keys() == {"id", "event_type", "at", "subject", "data", "context"}
    assert resync["data"]["code"] == "cursor_expired"


def test_a_410_in_the_middle_of_a_snapshot_begins_it_again(feed):
    order(1, 2, 3)
    once = iter([rotate])
    consumer = subscribe(feed, action=lambda event: next(once, int)(), start="snapshot", batch=2)
    run_subscriptions()
    assert consumer.totals == [1, 2, "feed.resync", 1, 2, 3]


def test_a_resync_is_retried_unchanged_and_retention_gives_one_too(feed, monkeypatch):
    tries = []
    consumer = subscribe(feed, action=lambda it: (tries.append(it), fail_at("feed.resync")(it)))
    order(1), testing.events(feed)
    with monkeypatch.context() as patch:
        patch.setattr(feed, "retention", timedelta(microseconds=1))
        fails(), fails()
    consumer.action = None
    run_subscriptions()
    assert (tries, consumer.totals) == ([consumer.events[0]] * 2, ["feed.resync", 1])


@pytest.mark.parametrize(
    ("start", "expected"),
    [("now", [9]), ("start", [1, 1, 2, 9]), ("snapshot", ["feed.resync", 2, 9])],
)
def test_restart(feed, start, expected):
    consumer = subscribe(feed)
    order(1).delete(), run_subscriptions(), order(2), consumer.batches.clear()
    assert command("restart", "it", "--from", start)["lag_events"] == len(expected) - 1 - (
        start == "snapshot"
    )
    order(9), run_subscriptions()
    assert consumer.totals == expected


def test_a_paused_one_gets_nothing_and_loses_nothing(feed):
    consumer = subscribe(feed)
    assert command("pause", "it")["state"] == "paused"
    order(1), run_subscriptions()
    assert consumer.totals == []
    command("resume", "it"), run_subscriptions()
    assert consumer.totals == [1]


def test_a_function_may_write_to_a_tracked_table(feed):
    def double(event):
        if (total := event["data"]["total"]) < 8:
            order(2 * total)

    first, second = subscribe(feed, "a"), subscribe(feed, "b", double)
    order(1), run_subscriptions()
    assert first.totals == second.totals == [1, 2, 4, 8]


def test_functions_that_never_catch_up_fail_a_test_instead_of_hanging_it(feed, monkeypatch):
    monkeypatch.setattr(testing, "MOST_ROUNDS", 3)
    subscribe(feed, action=lambda event: order(1)), order(1)
    with pytest.raises(RuntimeError, match="never catch up"):
        run_subscriptions()


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_forget_leaves_no_text_in_a_stored_error(feed, monkeypatch, is_in_flight):
    subscribe(feed, action=fail_at(4711))
    (secret := order(4711)).save()
    forget = lambda key=secret.pk: (secret.delete(), feed.forget(Order, key))  # noqa: E731
    if is_in_flight:
        fail = Lease.fail
        monkeypatch.setattr(Lease, "fail", lambda *args: (forget(), fail(*args)))
    fails()
    if not is_in_flight:
        assert "4711" in stored("it").last_error
        forget()
    assert stored("it").last_error == "ValueError"


@committing
def test_after_a_commit_that_fails_or_a_callback_that_does(feed, caplog):
    def action(event):
        note(event)
        if event["data"]["total"] == 2:
            # A foreign key is checked at the commit.
            Order.objects.create(customer_id=10**6, total=0)
        transaction.on_commit(lambda: 1 / 0)

    subscribe(feed, action=action), order(1, 2, 3)
    with pytest.raises(IntegrityError):
        run_subscriptions()
    assert (noted(), stored("it").state) == (["1"], "failing")
    assert len(command("skip", "it")["skipped_now"]) == 1
    run_subscriptions()
    assert (noted(), stored("it").state) == (["1", "3"], "active")
    assert "on_commit callback of the function it failed" in caplog.text


@committing
def test_the_helpers_work_after_a_flush_and_in_a_copy_of_the_test_database(feed):
    consumer = subscribe(feed)
    order(1), run_subscriptions()
    call_command("flush", interactive=False, verbosity=0)
    Subscription.objects.update(identity="another process's")
    order(2), run_subscriptions()
    assert (consumer.totals, totals(testing.events(feed))) == ([1, 2], [2])


def test_an_async_function_behind_a_decorator_fails_and_loses_no_event(feed):
    async def handle(events):
        pass

    made = []
    feed.subscribe("it")(lambda events: made.append(handle(events)) or made[0]), migrate(), order(1)
    with pytest.raises(TypeError, match="no async"):
        run_subscriptions()
    assert (listed("it")["state"], listed("it")["lag_events"]) == ("failing", 1)
    made[0].close()


def test_outside_a_test_run_a_copy_of_the_database_stays_paused(feed, settings, monkeypatch):
    it = subscribe(feed)
    monkeypatch.delattr("django.core.mail.outbox")
    settings.SECRET_KEY = "staging"
    order(1), run_subscriptions()
    assert (it.totals, listed("it")["state"]) == ([], "paused")


def test_the_events_before_one_that_fails_are_handled_twice_at_most(feed):
    calls = []
    subscribe(feed, action=lambda it: (calls.extend(totals([it])), fail_at(3)(it)))
    order(1, 2, 3, 4), fails(), fails(), fails()
    assert calls == [1, 2, 3, 1, 2, 3, 3, 3]


def test_an_error_that_only_a_whole_batch_causes_is_raised_and_logged(feed, caplog):
    @feed.subscribe("it")
    def takes_one(events):
        [_] = events

    migrate(), order(1, 2)
    with pytest.raises(ValueError, match="too many values"):
        run_subscriptions()
    assert "too many values" in caplog.text


def test_an_event_from_before_an_epoch_can_be_skipped_and_the_resync_still_comes(feed):
    consumer = subscribe(orders, action=fail_at(2))
    order(1, 2, 3), rotate(), order(4), fails()
    command("skip", "it"), run_subscriptions()
    assert consumer.totals == [1, 3, "feed.resync", 4]
