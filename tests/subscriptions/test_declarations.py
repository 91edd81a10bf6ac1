"""Wrong declarations, and what a deploy does to a subscription."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError

from changes.errors import UntrackedWrite
from changes.subscriptions import due
from changes.subscriptions.declarations import declared
from changes.subscriptions.leases import Lease
from changes.subscriptions.models import COPIED, Subscription
from changes.testing import run_subscriptions
from tests.shop.feeds import orders
from tests.shop.models import Customer
from tests.subscriptions.conftest import (
    Consumer,
    command,
    listed,
    migrate,
    order,
    stored,
    subscribe,
)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "taken"}, "Two subscriptions are named 'taken'"),
        *(({"name": it}, "up to 59 letters") for it in ("", "a b", "whk_1", "a" * 61, print)),
        ({"start": "later"}, "Choose from: now, start.$"),
        ({"start": "snapshot"}, "no snapshot. Choose from: now, start.$"),
        ({"scope": {"colour": 1}}, "Choose from: customer"),
        *(({"scope": it}, "Choose from: customer") for it in ({}, "customer=1", {"a": 1, "b": 2})),
        *(({"scope": {"customer": it}}, "one value") for it in (None, [1], object())),
        ({"scope": {"customer": ""}}, "not be empty"),
        *(({"batch": it}, "from 1 to 10000") for it in (0, 10_001, "5", 1.0, True, None)),
    ],
)
def test_a_wrong_declaration_is_refused_with_the_valid_values(options, cause):
    orders.subscribe("taken")(print)
    with pytest.raises(ImproperlyConfigured, match=cause):
        orders.subscribe(**{"name": "it"} | options)
    assert list(declared) == ["taken"]


def test_a_function_whose_body_would_never_run_is_refused():
    async def coroutine(events):
        pass

    def generator(events):
        yield

    for function in (coroutine, generator, None):
        with pytest.raises(ImproperlyConfigured, match="plain function"):
            orders.subscribe("it")(function)


def test_a_wrong_mirror_is_refused_and_its_password_is_not_shown(feed, tmp_path):
    feed.mirror("first", tmp_path / "copy")
    for which, name, destination, cause in [
        (orders, "it", tmp_path / "other", "snapshot=True"),
        (feed, "it", "mysql://me:hunter2@127.0.0.1/db", "postgresql://"),
        (feed, "it", 5, "instance of Destination"),
        (feed, "it", tmp_path / "copy", "'first' has the same destination"),
        (feed, "postgresql://me:hunter2@127.0.0.1/db", "it", "first argument is its name"),
    ]:
        with pytest.raises(ImproperlyConfigured, match=cause) as raised:
            which.mirror(name, destination)
        assert "hunter2" not in str(raised.value)


def test_one_that_no_migrate_has_seen_says_so(feed):
    feed.subscribe("it")(print)
    assert (listed("it")["state"], listed("it")["cursor"]) == ("not migrated", None)
    with pytest.raises(CommandError, match="Run the migrate command"):
        command("pause", "it")
    migrate()
    for name in ("other", "\0", "\ud800"):
        with pytest.raises(CommandError, match="Choose from: it"):
            command("pause", name)


def test_a_declaration_that_comes_back_goes_on_unless_its_place_was_removed(feed):
    subscribe(feed), order(1)
    with pytest.raises(CommandError, match="still declared"):
        command("remove", "it")
    declared.clear(), migrate(), order(2)
    assert (listed("it")["state"], due.scan([Subscription]).due) == ("not declared", [])
    consumer = subscribe(feed, start="snapshot", batch=1)
    run_subscriptions()
    assert consumer.totals == [1, 2]

    declared.clear(), order(3)
    assert command("remove", "it") == {"name": "it", "state": "removed"}
    consumer = subscribe(feed)
    order(4), run_subscriptions()
    assert consumer.totals == [4]


def test_a_new_scope_or_feed_is_a_resync_and_only_the_migrated_code_runs(feed):
    bob = Customer.objects.create(name="Bob")
    subscribe(feed), order(1), order(2, customer=bob)
    old_lease, old = Lease.take(Subscription, "it"), declared.pop("it")
    feed.subscribe("it", scope={"customer": bob.pk})(consumer := Consumer())
    old_lease.release()
    assert (listed("it")["state"], Lease.take(Subscription, "it")) == ("not migrated", None)

    new, declared["it"] = declared["it"], old
    old_lease, declared["it"] = Lease.take(Subscription, "it"), new
    migrate(), migrate()
    assert not old_lease.write(failures=0)
    declared["it"] = old
    assert Lease.take(Subscription, "it") is None
    declared["it"] = new
    run_subscriptions()
    assert consumer.totals == ["feed.resync", 2]
    assert "scope, model or mappings have changed" in consumer.events[0]["data"]["message"]

    declared.clear()
    consumer = subscribe(orders)
    order(3), run_subscriptions()
    assert consumer.totals == ["feed.resync", 3]


def test_in_a_copy_of_the_database_even_a_new_one_is_paused(feed, settings):
    subscribe(feed), order(1)
    settings.SECRET_KEY = "staging"
    subscribe(feed, "new", start="start")
    assert [it["paused_because"] for it in command("list")["subscriptions"]] == [COPIED] * 2
    assert due.scan([Subscription]).due == []
    Subscription.objects.update(failures=1)
    with pytest.raises(CommandError, match="is a copy"):
        command("skip", "it")
    command("resume", "new")
    assert due.scan([Subscription]).due == [stored("new")]


def test_a_fixture_is_refused(feed):
    subscribe(feed)
    with pytest.raises(UntrackedWrite, match=r"--exclude changes\."):
        stored("it").save_base(raw=True)
