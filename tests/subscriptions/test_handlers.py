"""Handlers and their failed deliveries. tests/libraries has Celery and Django's tasks."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from rest_framework import serializers
from rest_framework.permissions import AllowAny

from changes.context import context
from changes.feeds import Feed
from changes.guard import untracked
from changes.log import contexts, pruning
from changes.models import Event
from changes.monitoring.prometheus import Collector
from changes.subscriptions import failed_deliveries, leases
from changes.subscriptions.failures import Failure
from changes.subscriptions.models import FailedDelivery
from changes.testing import events, run_subscriptions
from tests.admin.forms import Form, list_url, page_url, verb_url, words
from tests.changes.reading import verify
from tests.shop.feeds import orders
from tests.shop.models import Customer, Issue, Order, Specimen, Tag
from tests.subscriptions.conftest import command, listed, migrate, order, rotate, stored
from tests.support.docs import code_blocks
from tests.support.project import manual
from tests.support.waiting import eventually


@pytest.fixture
def shop(db):
    feed = Feed("shop", snapshot=True, scopes=["customer"], permission_classes=[AllowAny])
    feed.publish(Issue, ["title", "views"], scopes={"customer": "customer"})
    feed.publish(Specimen, ["decimal"])
    return feed


class Handler:
    """It notes each event in a table, and raises for the titles in `bad`."""

    def __init__(self, feed, model=Issue, bad=(), **options):
        self.bad, self.events = set(bad), []
        feed.on("it", model, **options)(self), migrate()

    def __call__(self, event):
        Tag.objects.create(name=(title := event["data"].get("title", event["event_type"])))
        if title in self.bad:
            raise ValueError(f"Bad {title}")
        self.events.append(event)


def handled():
    return list(Tag.objects.order_by("pk").values_list("name", flat=True))


def write(title, pk=None):
    Issue(pk, title=title).save()


def fails(error=ValueError):
    with pytest.raises(error):
        run_subscriptions()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "new paid paid shipped paid paid"),
        ({"change": "created"}, "new"),
        ({"change": "deleted"}, "paid"),
        ({"changed": ["views"]}, "paid"),
        ({"becomes": {"title": "paid"}}, "paid paid"),
        ({"becomes": {"title": "new"}}, "new"),
        ({"becomes": {"title": "paid", "views": 1}}, "paid paid"),
        ({"becomes": {"title": "new"}, "change": "updated"}, ""),
    ],
)
def test_which_writes_call_it(shop, options, expected):
    Handler(shop, **options), write("new"), Specimen.objects.create()
    for values in [
        {"title": "paid"},
        {"views": 1, "customer": 2},
        {"title": "shipped"},
        {"title": "paid"},
    ]:
        Issue.objects.update(**values)
    Issue.objects.all().delete(), run_subscriptions(), run_subscriptions()
    assert handled() == expected.split()


def test_becomes_compares_by_value(shop):
    Handler(shop, Specimen, becomes={"decimal": Decimal(9)})
    Specimen.objects.create(decimal=9), Specimen.objects.create(decimal=90), run_subscriptions()
    assert len(handled()) == 1


class Timed(serializers.Serializer):
    datetime = serializers.DateTimeField()


@pytest.mark.parametrize("shape", [{"fields": ["datetime"]}, {"serializer": Timed}])
@pytest.mark.parametrize("time", ["2026-01-01 09:00", "2026-01-01 01:00+01:00"])
def test_becomes_takes_a_time_in_any_zone_or_none(db, settings, shape, time):
    settings.TIME_ZONE = "Asia/Tokyo"
    (feed := Feed("shop", permission_classes=[AllowAny])).publish(Specimen, **shape)
    handler = Handler(feed, Specimen, becomes={"datetime": datetime.fromisoformat(time)})
    for hour in (0, 9):
        Specimen.objects.create(datetime=datetime(2026, 1, 1, hour, tzinfo=UTC))
    run_subscriptions()
    assert [it["record"]["id"] for it in handler.events] == [str(Specimen.objects.first().pk)]


def test_a_tracked_model_gives_its_record_change_and_context(db):
    handler = Handler(orders, Order, change="updated")
    with context(job="x"):
        (it := order(1)).save(), run_subscriptions()
    [event] = handler.events
    assert (event["record"]["id"], event["change"]) == (str(it.pk), "updated")
    assert event["context"]["job"] == "x"


def test_no_baseline_repair_or_snapshot_calls_it(shop):
    write("old"), Handler(shop)
    command("restart", "it", "--from", "start")
    with untracked():
        Issue.objects.update(title="hidden")
    verify("--repair"), run_subscriptions()
    assert (len(events(shop)), handled()) == (2, [])
    with pytest.raises(CommandError, match="only from: now, start"):
        command("restart", "it", "--from", "snapshot")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Customer, {}, "no model Customer.*Issue, Specimen"),
        (Issue, {"change": "saved"}, "created, updated, deleted"),
        (Issue, {"changed": "title"}, "takes a list"),
        (Issue, {"becomes": {"titel": "a"}}, "no key 'titel'.*title"),
        (Issue, {"becomes": {"views": "many"}}, "cannot become"),
        (Issue, {"becomes": {"title": ["a", "b"]}}, "one string"),
        (Issue, {"becomes": {"title": ("a", "b")}}, "one string"),
        (Issue, {"becomes": {"title": {"a", "b"}}}, "one string"),
        (Issue, {"becomes": {"title": str.isupper}}, "not a function"),
        (Issue, {"change": "deleted", "changed": ["title"]}, "no event is deleted"),
        (Order, {"changed": ["total"]}, "published, and not tracked"),
    ],
)
def test_a_wrong_declaration_is_refused(shop, model, options, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        (orders if model is Order else shop).on("it", model, **options)


def test_a_failing_event_holds_up_only_its_own_record(shop):
    handler = Handler(shop, bad=["bad"])
    write("a", 1), write("bad", 2), write("b", 1), write("behind", 2), write("c", 3), fails()
    write("later", 2), write("d", 1), fails()
    assert handled() == ["a", "b", "c", "d"]
    it = listed("it")
    assert (it["state"], it["lag_events"], it["failed_deliveries"]) == ("active", 0, 3)
    first, second, _ = it["oldest_failed_deliveries"]
    assert first["event"] == {
        "id": events(shop)[1]["id"],
        "record_type": "shop.issue",
        "record_id": "2",
    }
    assert (first["error"], first["failures"], second["retry_at"]) == (
        "ValueError: 'Bad bad'",
        2,
        None,
    )
    [gauge] = [it for it in Collector().collect() if it.name.endswith("failed_deliveries")]
    assert gauge.samples[0].value == 3
    handler.bad.clear()
    assert command("retry", "it")["failed_deliveries"] == 0
    assert handled()[4:] == ["bad", "behind", "later"]


def test_skip_discards_the_oldest_or_all(shop):
    Handler(shop, bad=["bad"])
    write("bad", 1), write("behind", 1), write("bad", 2), write("bad", 3), fails()
    assert command("skip", "it")["skipped_now"] == [events(shop)[0]["id"]]
    fails()
    assert (len(command("skip", "it", "--all")["skipped"]), handled()) == (3, ["behind"])
    with pytest.raises(CommandError, match="no failed delivery"):
        command("skip", "it")


def test_past_the_most_it_stops_and_loses_nothing(shop, monkeypatch):
    monkeypatch.setattr(failed_deliveries, "MOST", 2)
    handler = Handler(shop, bad=["bad"])
    for title in ["bad", "bad", "a", "bad", "b", "bad"]:
        write(title)
    fails(Failure), fails(Failure)
    assert (handled(), listed("it")["state"], FailedDelivery.objects.count()) == (
        ["a"],
        "failing",
        3,
    )
    handler.bad.clear(), run_subscriptions()
    assert (sorted(handled()), listed("it")["state"]) == (["a", "b", *["bad"] * 4], "active")


def prune(feed):
    feed.retention = timedelta(microseconds=1)
    eventually(
        lambda: [*pruning.prune(feed), Event.objects.filter(feed=feed.name).exists()][-1] is False
    )
    feed.retention = None


def test_they_outlive_pruning_which_also_gives_a_resync(shop):
    handler = Handler(shop, bad=["bad"])
    write("bad"), fails(), write("missed"), prune(shop), write("kept"), handler.bad.clear()
    run_subscriptions()
    assert handled() == ["bad", "feed.resync", "kept"]


def test_a_page_that_is_pruned_while_it_is_read_is_no_silent_gap(shop, monkeypatch):
    Handler(shop), write("a")
    real = Event.objects.filter

    def pruned_first(**conditions):
        if "position__range" in conditions:
            monkeypatch.undo(), prune(shop)
        return real(**conditions)

    monkeypatch.setattr(Event.objects, "filter", pruned_first)
    run_subscriptions()
    assert handled() == ["feed.resync"]


def test_an_epoch_costs_no_stored_event(shop):
    handler = Handler(shop, bad=["feed.resync"])
    write("a"), write("b"), rotate(), rotate(), write("c"), fails()
    with pytest.raises(CommandError, match="never skipped"):
        command("skip", "it")
    handler.bad.clear(), run_subscriptions(), write("d"), rotate(), write("e"), run_subscriptions()
    assert handled() == ["a", "b", "c", "feed.resync", "d", "feed.resync", "e"]


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_forget_erases_them_but_for_the_deletion(shop, monkeypatch, is_in_flight):
    handler = Handler(shop, bad=["secret"])
    with context(user="secret"):
        write("secret", 1), Issue.objects.all().delete()
    if is_in_flight:
        real = contexts.of_rows
        monkeypatch.setattr(
            contexts,
            "of_rows",
            lambda *it: (real(*it), monkeypatch.undo(), shop.forget(Issue, 1))[0],
        )
        run_subscriptions()
    else:
        fails(), shop.forget(Issue, 1)
    assert "secret" not in str(list(FailedDelivery.objects.values()))
    run_subscriptions()
    assert [(it["change"], it["data"], it["erased"]) for it in handler.events] == [
        ("deleted", {}, True)
    ]


class Choosy(serializers.Serializer):
    title = serializers.SerializerMethodField()

    def get_title(self, issue):
        assert issue.title != "paid"
        return issue.title


@pytest.mark.parametrize("ending", ["a later write", "a write back", "giving up"])
def test_a_held_write_that_is_dropped_gives_a_resync(db, ending):
    feed = Feed("shop", snapshot=True, permission_classes=[AllowAny])
    feed.publish(Issue, serializer=Choosy)
    Handler(feed, becomes={"title": "paid"})
    write("new", 1), write("paid", 1), run_subscriptions()
    assert handled() == []
    if ending == "giving up":
        verify("--give-up")
    else:
        write("shipped" if ending == "a later write" else "new", 1)
    run_subscriptions()
    assert handled() == ["feed.resync"]


def test_a_handler_may_forget_its_record_on_a_retry(shop):
    is_mended = []

    @shop.on("it", Issue, change="deleted")
    def forget(event):
        assert is_mended
        shop.forget(Issue, event["record"]["id"])

    migrate(), write("secret"), Issue.objects.all().delete(), fails(AssertionError)
    is_mended.append(True), run_subscriptions()
    assert ("secret" in str(events(shop)), FailedDelivery.objects.count()) == (False, 0)


def test_the_runner_retries_by_itself(shop, start_runner, monkeypatch):
    monkeypatch.setattr(leases, "LONGEST_BACKOFF", 200_000)
    handler = Handler(shop, bad=["bad"])
    write("bad"), start_runner()
    eventually(lambda: FailedDelivery.objects.filter(failures__gt=1).exists())
    handler.bad.clear()
    eventually(lambda: handled() == ["bad"])


def test_the_admin_lists_retries_and_discards(shop, admin_client):
    Handler(shop, bad=["<b>bad"]), write("<b>bad", 1), write("behind", 1), fails()
    first, second = FailedDelivery.objects.order_by("pk")
    assert "2 failed deliveries" in words(admin_client.get(page_url(stored("it"))))
    page = admin_client.get(list_url(FailedDelivery), {"subscription": "it"})
    assert f"{first.event_uid}: shop.issue 1 ValueError: 'Bad <b>bad'" in words(page)
    page = admin_client.get(page_url(first))
    assert page_url(Event.objects.get(uid=first.event_uid)) in page.text
    assert "/do/retry/" not in admin_client.get(page_url(second)).text
    assert "1 event will be retried" in Form(admin_client, verb_url(first, "retry")).submit()
    assert "Discarded 1 event" in Form(admin_client, verb_url(first, "discard")).submit()
    run_subscriptions()
    assert (handled(), stored("it").skipped[0][1]) == (["behind"], "admin")


RECEIPTS = """
import json
from django.contrib.auth.models import User
from django.core import mail
from django.core.management import call_command
from django.test.utils import setup_test_environment
from changes.recovery import epochs
from changes.testing import run_subscriptions
from shop.models import Order
setup_test_environment()
Order.objects.create(customer=User.objects.create(email="ann@example.com"))
Order.objects.update(status="paid"), Order.objects.update(status="shipped")
epochs.rotate(by="test", reason="a drill"), run_subscriptions()
print(json.dumps([it.to for it in mail.outbox]))
"""


def test_the_manuals_handler_sends_one_receipt(project):
    project.add([*manual(), code_blocks("engine/handlers.md", "python")[0]]).run(
        "makemigrations", "shop"
    )
    project.run("migrate")
    assert project.python(RECEIPTS) == [["ann@example.com"]]


SEEN = """# shop/models.py
class Seen(models.Model):
    order, status = models.IntegerField(), models.TextField()
"""
# It fails for some records until told otherwise, and kills its process at a random commit.
DYING = """# shop/feeds.py
import os, random, signal
from django.db.backends.base.base import BaseDatabaseWrapper
from changes.subscriptions import leases
from shop.models import Seen

leases.LEASE, leases.RENEW_SECONDS, leases.LONGEST_BACKOFF = 300_000, 0.05, 50_000
commit, left = BaseDatabaseWrapper.commit, [int(os.environ.get("COMMITS", -1))]

def dying(self):
    for action in (lambda: commit(self), int):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        action()
BaseDatabaseWrapper.commit = dying

@orders.on("seen", Order)
def seen(event):
    Seen.objects.create(order=event["data"]["id"], status=event["data"]["status"])
    assert event["data"]["id"] % 3 or os.path.exists("mended")
"""
WRITES = """
from django.contrib.auth.models import User
from shop.models import Order
Order.objects.bulk_create(Order(customer=it) for it in [User.objects.create()] * 20)
Order.objects.update(status="paid"), Order.objects.update(status="shipped")
"""
SAW = """
import json
from shop.models import Seen
print(json.dumps(list(Seen.objects.order_by("order", "pk").values_list("order", "status"))))
"""


def test_through_kills_each_event_is_handled_once(project):
    project.add([*manual(), SEEN, DYING]).run("makemigrations", "shop")
    project.run("migrate"), project.python(WRITES)
    for commits in (21, 24, 27, 22, 19, 26):
        if commits == 22:
            (project.folder / "mended").touch()
        project.environment["COMMITS"] = str(commits)
        assert project.run("subscription", "run", check=False).returncode == -9
    del project.environment["COMMITS"]

    def has_caught_up():
        [it] = json.loads(project.run("subscription", "list").stdout)["subscriptions"]
        return not (it["lag_events"] or it["failed_deliveries"])

    assert 0 < len(project.python(SAW)) < 60
    with project.upkeep(), project.upkeep():
        eventually(has_caught_up, 60)
    expected = [[n, status] for n in range(1, 21) for status in ("new", "paid", "shipped")]
    assert project.python(SAW) == expected
