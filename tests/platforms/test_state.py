"""The two stores, and what a restore or a failover looks like with each and with none."""

from contextlib import ExitStack

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from redis import Redis

from changes.backends import backend
from changes.models import Epoch, Event, Head, TakeBack
from changes.recovery import identity, journal, state, witness
from changes.subscriptions.failover import Adopter
from changes.subscriptions.models import Subscription
from changes.subscriptions.workers import Worker
from changes.testing import events, run_subscriptions
from tests.admin.forms import words
from tests.shop.models import Order
from tests.subscriptions.conftest import command, committing, order, stored, subscribe
from tests.support.services import redis_cluster, redis_server
from tests.support.waiting import eventually, free_port

pytestmark = committing


class Server:
    """A Redis server that keeps nothing over a restart."""

    def __init__(self, folder):
        self.folder, self.port, self.stack = folder, free_port(), ExitStack()
        self.client = Redis("127.0.0.1", self.port)

    def start(self):
        self.stack.enter_context(redis_server(self.folder, port=self.port))

    def stop(self):
        self.stack.close()


@pytest.fixture
def redis(tmp_path, use_redis):
    (server := Server(tmp_path)).start()
    use_redis(server.port)
    yield server
    server.stop()


@pytest.fixture(params=["folder", "redis"])
def store(request, settings, tmp_path):
    settings.CHANGES_STATE_DIR = tmp_path / "state"
    if request.param == "redis":
        request.getfixturevalue("redis")
    return state.store()


@pytest.fixture
def move(monkeypatch):
    """Makes the database look as it does after a failover, or in a loaded dump."""

    def move():
        for name in ("lineage", "identity"):
            facts = [f"{it}0" for it in getattr(backend.catalog, name)()]
            monkeypatch.setattr(backend.catalog, name, facts.copy)

    monkeypatch.setattr(identity, "is_test_run", lambda: False)
    return move


def watch():
    witness.check(), witness.keep_up_to_date(600)


def restart():
    witness._memory = witness.Memory(None, "", None, False)


def epochs():
    witness.check(), witness.check()
    return Epoch.objects.count()


def forget_one(feed):
    key = (record := order(1)).pk
    record.delete(), events(feed), feed.forget(Order, key)


def use_whole(store):
    assert (store.read("a"), store.size("a"), list(store.lines("a"))) == (None, 0, [])
    assert (store.swap("a", None, b"1"), store.swap("a", None, b"2")) == (True, False)
    assert (store.swap("a", b"1", b"3"), store.read("a")) == (True, b"3")
    store.append("a", b"\nfour"), store.append("a", b"\nfive")
    assert [it.strip() for it in store.lines("a")] == [b"3", b"four", b"five"]
    assert (store.size("a"), list(store.lines("a", -4))) == (11, [b"five"])
    store.delete("a"), store.delete("a"), store.touch("b.identity"), store.mark_up_to_date(600)
    assert (store.read("a"), list(store.stamps())) == (None, ["b.identity"])
    assert store.is_up_to_date()


def test_both_stores_do_the_same(store):
    use_whole(store)


def test_so_does_a_redis_cluster_through_any_node(tmp_path, use_redis):
    with redis_cluster(tmp_path) as ports:
        for port in ports:
            use_whole(use_redis(port))


def test_another_host_notices_a_restore_and_repeats_the_takebacks(feed, store):
    forget_one(feed), watch(), restart()
    TakeBack.objects.all().delete(), Event.objects.update(uid="evt_other")
    assert epochs() == 2
    assert TakeBack.objects.count() == 1


@pytest.mark.parametrize(("has_state", "expected"), [(True, 1), (False, 2)])
def test_a_moved_database_starts_an_epoch_unless_the_state_vouches_for_it(
    feed, store, move, has_state, expected
):
    order(1), events(feed), watch(), restart(), move()
    if not has_state:
        store.delete(f"{journal.origin()}.json")
    assert epochs() == expected


def test_a_state_does_not_vouch_for_what_another_host_has_delivered(feed, settings, tmp_path, move):
    subscribe(feed)
    settings.CHANGES_STATE_DIR = tmp_path / "ours"
    watch()
    head = Head.objects.values().get(feed=feed.name)
    settings.CHANGES_STATE_DIR = tmp_path / "theirs"
    restart(), watch(), order(1), run_subscriptions(), restart(), move()
    (
        Event.objects.filter(feed=feed.name).delete(),
        Head.objects.filter(feed=feed.name).update(**head),
    )
    settings.CHANGES_STATE_DIR = tmp_path / "ours"
    assert epochs() == 2


def test_with_no_state_a_function_is_told_of_a_move(feed, settings, move):
    settings.CHANGES_STATE_DIR, settings.CHANGES_IDENTITY = None, "production"
    consumer = subscribe(feed)
    assert epochs() == 1
    move(), witness.check(), run_subscriptions()
    assert consumer.totals == ["feed.resync"]
    assert Epoch.objects.latest().reason == witness.MOVED


def test_a_failover_that_loses_only_the_event_just_delivered_starts_an_epoch(feed, store, move):
    consumer = subscribe(feed)
    watch(), order(1), run_subscriptions(), restart(), move()
    Event.objects.update(uid="evt_other")
    assert (consumer.totals, epochs()) == ([1], 2)


def test_an_event_that_is_lost_before_it_is_noted_is_not_delivered(feed, store, move, monkeypatch):
    def restore_and_note(*args, note=witness.note):
        Event.objects.update(tag=1), note(*args)

    consumer = subscribe(feed)
    watch(), order(1), monkeypatch.setattr(witness, "note", restore_and_note)
    monkeypatch.setattr(Worker, "run", Worker.step)
    run_subscriptions()
    assert consumer.totals == []


def goes_down(redis):
    redis.stop()


def misses_the_heartbeat(redis):
    state.store().mark_up_to_date(0.001)
    eventually(lambda: not state.store().is_up_to_date())


def comes_back_from_its_own_file(redis):
    witness.keep_up_to_date(None), redis.client.save(), redis.stop(), redis.start()
    assert redis.client.keys()


@pytest.mark.parametrize("fault", [goes_down, misses_the_heartbeat, comes_back_from_its_own_file])
def test_redis_vouches_only_while_it_is_up_to_date(feed, redis, move, fault):
    order(1), events(feed), watch(), fault(redis), restart(), move()
    assert epochs() == 2


def test_while_redis_is_down_all_goes_on_and_a_restore_is_noticed(feed, redis, caplog):
    consumer = subscribe(feed)
    watch(), redis.stop(), forget_one(feed), run_subscriptions(), watch()
    assert len(consumer.events) == 2
    assert "Cannot save take-backs" in caplog.text
    assert "until the Redis server" in witness.why_takebacks_may_be_lost()
    assert epochs() == 1
    Event.objects.update(uid="evt_other")
    assert epochs() == 2


def test_an_emptied_store_gets_the_takebacks_again(feed, store):
    forget_one(feed), watch()
    before = list(journal.read(origin := journal.origin()))
    store.delete(journal.name_of(origin))
    assert epochs() == 1
    assert list(journal.read(origin)) == before != []


def test_operators_are_told_if_takebacks_will_not_last(
    feed, settings, tmp_path, admin_client, capsys
):
    def said():
        call_command("forget", "sales", "shop.order", "7")
        return capsys.readouterr().err, words(admin_client.get("/admin/"))

    settings.CHANGES_STATE_DIR = None
    assert all("will not outlive a restore" in it for it in said())
    settings.CHANGES_STATE_DIR = tmp_path
    watch()
    assert not any("will not outlive a restore" in it for it in said())


def test_a_name_alone_says_where_subscriptions_run(feed, settings, move):
    consumer = subscribe(feed)
    settings.CHANGES_IDENTITY = "production"
    Adopter().check(), move()
    settings.SECRET_KEY = "new"
    order(1), command("run", "--once")
    assert consumer.totals[-1] == 1

    settings.CHANGES_IDENTITY = "staging"
    order(2)
    with pytest.raises(CommandError, match="Paused: it"):
        command("run", "--once")
    assert (consumer.totals[-1], stored("it").state) == (1, "paused")
    command("resume", "it")
    assert Subscription.objects.get().state == "active"


def test_environments_with_names_can_share_a_redis(feed, redis, settings):
    settings.CHANGES_IDENTITY = "production"
    order(1), events(feed), watch(), restart()
    # An older dump of production.
    settings.CHANGES_IDENTITY = "staging"
    assert state.store().read(f"{journal.origin()}.json") is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("STATE_URL", "http://user:secret@host"),
        ("STATE_URL", "redis://user:secret@host:port"),
        ("STATE_URL", "redis://user:secret@host?misspelt=1"),
        ("STATE_URL", ["redis://secret"]),
        ("IDENTITY", ""),
        ("MAX_CONNECTIONS", 2),
        ("MAX_CONNECTIONS", "10"),
        ("IDENTITY", True),
        ("METRICS_TOKEN", b"secret"),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(settings, name, value):
    setattr(settings, f"CHANGES_{name}", value)
    [message] = run_checks()
    assert (message.id, f"CHANGES_{name}" in message.msg) == ("changes.E008", True)
    assert "secret" not in message.msg
