"""The admin says whether each copy is in step, and offers only what it would do."""

import io
import re
import sqlite3
from contextlib import closing

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from rest_framework.permissions import AllowAny

from changes.admin import subscription_text
from changes.client import Refused
from changes.client.destinations.sqlite import SQLite
from changes.errors import Refusal
from changes.feeds import Feed, registry
from changes.log import erasure, liveness
from changes.models import Claim, Epoch, Event, OutboxRow
from changes.monitoring import problems
from changes.monitoring.prometheus import Collector
from changes.subscriptions import check_requests, mirror_check
from changes.subscriptions.declarations import declared
from changes.subscriptions.models import FailedDelivery, MirrorCheck, Subscription
from changes.testing import events, run_subscriptions
from changes.utils import sql
from changes.utils.times import SECOND
from changes.webhooks import actions, signatures
from changes.webhooks.messages import Outcome
from changes.webhooks.models import Webhook
from tests.admin.forms import Form, list_url, page_url, verb_url, words
from tests.factories import StaffFactory
from tests.shop.models import Order
from tests.subscriptions.conftest import (
    command,
    committing,
    describe,
    listed,
    migrate,
    order,
    stored,
    subscribe,
)
from tests.subscriptions.test_functions import fail_at, fails
from tests.support.waiting import eventually, in_thread
from tests.webhooks.conftest import URL, answer

STATUS = "/admin/changes/status/"


@pytest.fixture(autouse=True)
def loopback(settings):
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]


@pytest.fixture
def read(admin_client):
    return lambda target=STATUS: words(
        admin_client.get(target if isinstance(target, str) else page_url(target))
    )


@pytest.fixture
def do(admin_client):
    return lambda target, verb, **data: Form(admin_client, verb_url(target, verb)).submit(**data)


@pytest.fixture
def offers(admin_client):
    return lambda row: set(re.findall(r"/do/(\w+)/", admin_client.get(page_url(row)).text))


@pytest.fixture
def mirror(feed, tmp_path):
    """Its copy has three orders."""
    feed.mirror("copy", tmp_path / "copy.db"), migrate(), order(1, 2, 3), run_subscriptions()
    return stored("copy")


def damage(mirror):
    with closing(sqlite3.connect(declared[mirror.pk].target)) as copy, copy:
        copy.execute("DELETE FROM records WHERE id = ?", [str(Order.objects.earliest("pk").pk)])


def wait(seconds):
    age = seconds * SECOND
    for table in (Subscription, Claim):
        table.objects.update(held_at=F("held_at") - age)
    OutboxRow.objects.update(written=F("written") - age)
    Event.objects.update(committed_at=F("committed_at") - age)


def metric(name):
    [family] = [it for it in Collector(may_fail=True).collect() if it.name == f"feedsite_{name}"]
    return [it.value for it in family.samples]


def link_to(event):
    return f'<a href="{page_url(Event.objects.get(uid=event["id"]))}">{event["id"]}</a>'


@committing
def test_page_command_health_and_metrics_agree_that_nothing_is_running_it(feed, read, monkeypatch):
    monkeypatch.setattr("changes.subscriptions.lag.LEASE", 35 * SECOND)
    subscribe(feed), order(1), run_subscriptions(), liveness.record()
    assert "Everything is in step." in read()
    wait(40)
    assert "Everything is in step, for now. No upkeep is running." in read()
    order(2, 3, 4)
    # The list comes first, while the writes are still unnumbered.
    for text in (read(list_url(Subscription)), read(stored("it")), read()):
        assert ("3 events behind" in text, "Nothing is running it." in text) == (True, True)
        assert "Active" not in text
    assert "Not everything is in step. No upkeep is running. The function it is behind" in read()
    assert (listed("it")["lag_events"], listed("it")["is_unattended"]) == (3, True)
    liveness.record()
    assert ("Catching up." in read(), listed("it")["is_unattended"]) == (True, False)
    # An upkeep is alive, but it does not run this subscription.
    wait(70), liveness.record()
    assert "Nothing is running it." in read()
    assert 70 <= metric("subscription_unattended_seconds")[0] <= listed("it")["unattended_seconds"]
    assert "The function it has work" in problems.find()[0]
    run_subscriptions()
    assert ("Everything is in step." in read(), problems.find()) == (True, [])
    assert metric("subscription_unattended_seconds") == [0]


def test_a_declaration_that_migrate_has_not_seen_is_not_in_step(feed, read):
    feed.subscribe("new")(print)
    assert re.search("Not everything is in step.* new is behind, and does not run.", read())


def test_each_kind_names_the_event_and_record_that_fail(feed, admin_client):
    subscribe(feed, "function", fail_at(1))
    feed.on("handler", Order)(fail_at(1)), migrate()
    single, batched = actions.add("sales", URL), actions.add("sales", f"{URL}/2", batch=5)
    record = f"shop.order {order(1).pk}"
    order(2)
    event = link_to(events(feed)[0])
    fails("function"), answer(single, Outcome(500)), answer(batched, Outcome(500))
    with pytest.raises(ValueError, match="Bad total 1"):
        run_subscriptions("handler")
    skippable = [stored("function"), single, batched]
    urls = [*map(page_url, [*skippable, stored("handler"), FailedDelivery.objects.get()])]
    for url in [*urls, *(verb_url(it, "skip") for it in skippable)]:
        text = admin_client.get(url).text
        assert (event in text, record in text) == (True, True), url
        assert ("No one event is known" in text) == (
            url in (page_url(batched), verb_url(batched, "skip"))
        )
    status = admin_client.get(STATUS).text
    assert (status.count(event), "The handler handler has 1 failed delivery" in status) == (3, True)


def test_a_mirror_names_the_record_that_it_was_refused(mirror, feed, admin_client, monkeypatch):
    def refuse(self, records, checkpoint):
        if records:
            raise Refused({it.key: "too long" for it in records})
        apply(self, records, checkpoint)

    apply, record = SQLite.apply, f"shop.order {order(4).pk}"
    monkeypatch.setattr(SQLite, "apply", refuse)
    with pytest.raises(Refused):
        run_subscriptions()
    text = admin_client.get(page_url(mirror)).text
    assert (link_to(events(feed)[-1]) in text, record in text) == (True, True)


def test_a_mirror_that_cannot_be_reached_names_what_waits(mirror, feed, admin_client, monkeypatch):
    order(4)
    monkeypatch.setattr(SQLite, "apply", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_subscriptions()
    assert link_to(events(feed)[-1]) in admin_client.get(page_url(mirror)).text


@committing
def test_check_and_repair_wait_for_upkeep_and_leave_their_results(mirror, read, do, offers):
    damage(mirror)
    assert "Never checked" in read()
    assert "No upkeep is running, so this may have to wait" in do(mirror, "check_copy")
    assert "A check is waiting, and nothing is running it." in read()
    assert not offers(mirror) & {"check_copy", "repair"}
    with pytest.raises(Refusal, match="requested already"):
        check_requests.request(mirror, repair=True)
    liveness.record(), check_requests.carry_out()
    assert "Not everything is in step. The mirror copy had 1 difference" in read()
    assert f"shop.order {Order.objects.earliest('pk').pk} Missing from the copy" in read(mirror)
    assert (metric("mirror_differences"), listed("copy")["last_check"]["differences"]) == ([1], 1)
    assert "A repair is waiting for upkeep." in do(mirror, "repair")
    check_requests.carry_out()
    assert "Repaired 1 difference in 3 records." in read(mirror)
    assert ("Everything is in step." in read(), metric("mirror_differences")) == (True, [0])
    assert command("check", "copy")["differences"] == 0


def test_the_commands_check_is_shown_and_answers_a_request(mirror, read):
    damage(mirror), check_requests.request(mirror, repair=True)
    with pytest.raises(CommandError, match="differs"):
        command("check", "copy")
    assert ("1 difference in 3 records." in read(), listed("copy")["requested"]) == (True, "repair")
    command("restart", "copy", "--from", "snapshot"), run_subscriptions()
    assert ("A rebuild has begun since." in read(), "had 1 difference" in read()) == (True, False)
    command("check", "copy", "--repair")
    assert ("No differences in 3 records." in read(), listed("copy")["requested"]) == (True, None)


def test_a_failed_repair_keeps_the_last_result_and_forgets_its_quote(mirror, read, monkeypatch):
    def refuse(*arguments):
        raise ValueError("<b>a name</b>")

    damage(mirror), check_requests.request(mirror, repair=False), check_requests.carry_out()
    monkeypatch.setattr(SQLite, "apply", refuse)
    check_requests.request(mirror, repair=True), check_requests.carry_out()
    assert "A repair could not finish: '<b>a name</b>'" in read(mirror)
    assert ("had 1 difference" in read(), listed("copy")["requested"]) == (True, None)
    key = (last := Order.objects.latest("pk")).pk
    last.delete(), erasure.forget(registry["sales"], Order, key)
    assert MirrorCheck.objects.get().error == "A repair could not finish"


def test_a_check_takes_turns_with_the_worker_at_a_projects_own_instance(feed, tmp_path):
    class Own(SQLite):
        def records(self):
            locked.append(declared["own"].lock.locked())
            return super().records()

    locked = []
    feed.mirror("own", Own(tmp_path / "own.db")), migrate(), order(1), run_subscriptions()
    check_requests.request(stored("own"), repair=False), check_requests.carry_out()
    assert (locked, listed("own")["last_check"]["records"]) == ([True], 1)


def test_a_copy_of_the_database_repairs_nothing(mirror, offers):
    damage(mirror), check_requests.request(mirror, repair=True)
    Subscription.objects.update(identity="another")
    check_requests.carry_out()
    assert "is a copy" in listed("copy")["check_error"]
    assert offers(mirror) & {"check_copy", "repair"} == {"check_copy"}


@committing
def test_one_process_has_a_check_until_it_falls_silent(mirror, read, gate, monkeypatch):
    compare, calls = mirror_check._compare, []
    monkeypatch.setattr(mirror_check, "_compare", lambda *it: calls.append(gate()) or compare(*it))
    monkeypatch.setattr(check_requests, "RENEW_SECONDS", 0.02)
    check_requests.request(mirror, repair=False)
    first = in_thread(check_requests.carry_out)
    gate.wait()
    MirrorCheck.objects.update(held_at=0)
    eventually(lambda: MirrorCheck.objects.get().held_at)
    check_requests.carry_out()
    assert ("A check is under way." in read(), calls) == (True, [])
    gate.open(), first.result(30)
    check_requests.request(mirror, repair=False)
    MirrorCheck.objects.update(holder="killed", held_at=sql.clock() - 21 * SECOND)
    check_requests.carry_out()
    assert (len(calls), listed("copy")["requested"]) == (2, None)


def test_rotation_says_what_each_gets_and_each_gets_that(mirror, feed, admin_client):
    consumer, handled = subscribe(feed, "function"), []
    feed.on("handler", Order)(handled.append), migrate()
    command("pause", (webhook := actions.add("sales", URL)).pk), order(4, 5)
    form = Form(admin_client, verb_url(Epoch, "rotate"))
    older = "gets the 2 events that it is behind by, then an order to resync,"
    for said in (
        "copy sales It gets a rebuild from the snapshot.",
        f"function sales It {older} then the whole snapshot.",
        f"handler sales It {older} and no snapshot.",
        f"{webhook} sales Once it runs again, it {older} and no snapshot.",
    ):
        assert said in form.text
    # A lag that has grown needs no second confirmation.
    order(6)
    assert "Rotated the epoch" in form.submit(feed="sales", reason="a drill")
    run_subscriptions("function", "handler")
    assert consumer.totals == [4, 5, 6, "feed.resync", 1, 2, 3, 4, 5, 6]
    assert [it["event_type"] for it in handled] == [*["order.created"] * 3, "feed.resync"]


def test_the_command_says_so_too_before_it_asks(mirror, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("no"))
    with pytest.raises(CommandError, match="Not confirmed"):
        call_command("rotate_epoch", "--reason", "a drill")
    assert "The mirror copy: It gets a rebuild" in capsys.readouterr().err


def test_restart_offers_each_start_that_works_and_no_other(mirror, feed, admin_client, do):
    (plain := Feed("plain", permission_classes=[AllowAny])).track(Order)(describe)
    feed.on("handler", Order)(print), subscribe(feed, "whole"), subscribe(plain, "part")
    for row, starts in [
        (mirror, ["snapshot"]),
        (stored("handler"), ["now", "start"]),
        (stored("part"), ["now", "start"]),
        (stored("whole"), ["now", "start", "snapshot"]),
        (actions.add("plain", URL), ["now", "start"]),
    ]:
        page = admin_client.get(verb_url(row, "restart")).text
        assert re.findall(r'<option value="(\w+)"', page) == starts
        assert all("Restarted the" in do(row, "restart", start=it) for it in starts)


def test_add_webhook_offers_only_what_some_feed_has(db, admin_client):
    registry.clear()
    assert "/do/create/" not in admin_client.get(list_url(Webhook)).text
    Feed("plain", permission_classes=[AllowAny])
    assert not re.search(
        "napshot[ ,.<]|Scope", Form(admin_client, verb_url(Webhook, "create")).text
    )
    Feed("whole", snapshot=True, scopes=["customer"], permission_classes=[AllowAny])
    text = Form(admin_client, verb_url(Webhook, "create")).text
    assert ("The snapshot (only whole)" in text, "Scope" in text) == (True, True)


def test_no_verb_is_offered_that_would_be_refused(feed, offers, read, monkeypatch):
    subscribe(feed, "function"), feed.on("handler", Order)(fail_at(1)), migrate()
    webhook = actions.add("sales", URL)
    order(1), events(feed), answer(webhook, Outcome(500)), command("pause", webhook.pk)
    assert {"resume", "skip", "roll_secret"} <= offers(webhook)
    Webhook.objects.update(secret="")
    assert not offers(webhook) & {"resume", "skip"}
    assert "Roll the secret, and then resume it." in read(webhook)
    for _ in range(signatures.MOST_OLD_SECRETS + 1):
        assert "roll_secret" in offers(webhook)
        actions.roll_secret(webhook.pk)
    assert "roll_secret" not in offers(webhook)

    with pytest.raises(ValueError, match="Bad total 1"):
        run_subscriptions("handler")
    assert offers(failed := FailedDelivery.objects.get()) == {"retry", "discard"}
    command("pause", "handler")
    assert offers(failed) == {"discard"}

    monkeypatch.setattr(feed.view, "read", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_subscriptions("function")
    assert offers(stored("function")) == {"pause", "resume", "restart"}


@committing
def test_a_long_list_keeps_the_troubled_webhooks_and_says_that_it_is_cut(feed, read, monkeypatch):
    monkeypatch.setattr(subscription_text, "MOST_LISTED", 1)
    actions.add("sales", f"{URL}/first"), liveness.record()
    command("pause", actions.add("sales", f"{URL}/second").pk)
    text = read()
    assert ("/first" in text, "/second" in text) == (False, True)
    assert "Everything shown here is in step" in text


def test_each_feed_and_subscription_costs_few_queries(feed, admin_client):
    def queries():
        with CaptureQueriesContext(connection) as made:
            admin_client.get(STATUS)
        return len(made)

    subscribe(feed), queries()
    first = queries()
    for n in range(5):
        subscribe(feed, f"more{n}")
    second = queries()
    Feed("other", snapshot=True, permission_classes=[AllowAny]).track(Order)(describe), migrate()
    assert (second - first <= 5 * 2, queries() - second <= 15) == (True, True)


def test_the_home_page_leads_to_the_status_only_those_who_may_see_it(db, client):
    for permissions, status in ([["view_epoch"], 403], [["view_event"], 200]):
        client.force_login(StaffFactory(permissions=permissions))
        assert (STATUS in client.get("/admin/").text) == (status == 200)
        assert client.get(STATUS).status_code == status
