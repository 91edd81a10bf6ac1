"""`feed.mirror`, to a SQLite file. tests/client has the algorithm and each destination."""

import io
import json
import sqlite3
from contextlib import closing

import pytest
from django.core import mail
from django.core.management import CommandError, call_command

from changes import testing
from changes.client import ClientError, Refused
from changes.guard import untracked
from changes.models import HeldRecord
from changes.recovery import journal
from changes.subscriptions import due, failed_deliveries, foreground, leases
from changes.subscriptions.declarations import declared
from changes.subscriptions.failures import Failure
from changes.subscriptions.mirrors import MirrorWorker
from changes.subscriptions.models import Subscription
from changes.testing import run_subscriptions
from tests.admin.forms import list_url, page_url
from tests.shop.models import Customer, Order
from tests.subscriptions.conftest import (
    command,
    committing,
    listed,
    migrate,
    order,
    rotate,
    stored,
    subscribe,
)
from tests.support.waiting import eventually, free_port


class Copy:
    def __init__(self, path):
        self.path = path

    def sql(self, statement):
        with closing(sqlite3.connect(self.path, 30)) as file, file:
            return file.execute(statement).fetchall()

    @property
    def totals(self):
        if not (self.path.exists() and self.sql("PRAGMA table_info(records)")):
            return []
        return sorted(json.loads(it)["total"] for (it,) in self.sql("SELECT data FROM records"))


@pytest.fixture
def copy(feed, tmp_path):
    order(1, 2)
    feed.mirror("copy", tmp_path / "copy.db"), migrate()
    return Copy(tmp_path / "copy.db")


def test_it_fills_follows_and_is_rebuilt_in_a_new_epoch(copy):
    assert (listed("copy")["lag_events"], listed("copy")["target"]) == (2, str(copy.path))
    run_subscriptions()
    assert copy.totals == [1, 2]
    Order.objects.filter(total=1).delete(), order(3), run_subscriptions()
    assert copy.totals == [2, 3]
    Order.objects.filter(total=2).delete(), rotate(), run_subscriptions()
    it = listed("copy")
    assert (copy.totals, it["lag_events"], it["resync_because"]) == ([3], 0, None)
    assert due.scan([Subscription]).due == []


@committing
def test_the_runner_notices_an_emptied_destination_on_a_quiet_feed(copy, start_runner, monkeypatch):
    monkeypatch.setattr(due, "PROBE", 100_000)
    monkeypatch.delattr(mail, "outbox")
    start_runner(), start_runner(), eventually(lambda: copy.totals == [1, 2])
    order(3), eventually(lambda: copy.totals == [1, 2, 3])
    copy.sql("DELETE FROM records")
    eventually(lambda: copy.totals == [1, 2, 3])


def checked(*options):
    """What `check` says of the copy as it fails, and the records that it names."""
    with pytest.raises(CommandError) as raised:
        call_command("subscription", "check", "copy", *options, stdout=(out := io.StringIO()))
    return str(raised.value), [it["problem"] for it in json.loads(out.getvalue())["differing"]]


def test_check_compares_with_the_tables(copy):
    run_subscriptions()
    with untracked():
        Order.objects.filter(total=1).update(total=5)
    assert checked() == ("The copy differs from the tables. --repair mends it.", ["outdated"])
    assert (command("check", "copy", "--repair")["differences"], copy.totals) == (1, [2, 5])
    assert command("check", "copy")["differences"] == 0


def test_check_of_a_scope_leaves_other_scopes_out(feed, tmp_path):
    ours, theirs = (Order.objects.create(customer=Customer.objects.create()) for _ in range(2))
    feed.mirror("copy", tmp_path / "copy.db", scope={"customer": ours.customer_id})
    migrate(), run_subscriptions()
    with untracked():
        Order.objects.filter(pk=theirs.pk).update(total=5)
        assert command("check", "copy")["differences"] == 0
        Order.objects.filter(pk=theirs.pk).update(customer=ours.customer)
    assert checked()[1] == ["outdated"]


def test_check_fails_for_a_held_record_and_for_a_failing_mirror(copy):
    run_subscriptions()
    Subscription.objects.update(failures=1, last_error="The disk is full.")
    assert checked() == ("The mirror is failing: The disk is full.", [])
    HeldRecord.objects.create(
        id=1,
        feed=stored("copy").feed,
        source="shop.order",
        cause=0,
        since=0,
        retry_at=0,
        timeouts=0,
    )
    assert checked("--repair")[1] == ["undescribed"]


def test_check_names_what_differs_and_repair_mends_it(copy, feed, settings):
    run_subscriptions()
    assert command("check", "copy")["differences"] == 0
    [(id,)] = copy.sql("UPDATE records SET data = '{}' WHERE data LIKE '%:1}' RETURNING id")
    with pytest.raises(CommandError, match="differs"):
        call_command("subscription", "check", "copy", stdout=(out := io.StringIO()))
    differing = [{"type": "shop.order", "id": id, "problem": "different"}]
    assert json.loads(out.getvalue())["differing"] == differing

    key, settings.SECRET_KEY = settings.SECRET_KEY, "staging"
    with pytest.raises(CommandError, match="is a copy"):
        command("check", "copy", "--repair")
    settings.SECRET_KEY = key
    assert (command("check", "copy", "--repair")["differing"], copy.totals) == (differing, [1, 2])
    subscribe(feed)
    with pytest.raises(CommandError, match="Only a mirror"):
        command("check", "it")


PICKY = (
    "CREATE TRIGGER picky BEFORE INSERT ON records WHEN json_extract(new.data, '$.total') = 13"
    " BEGIN SELECT raise(ABORT, 'unlucky'); END"
)


def refused():
    with pytest.raises(Refused):
        run_subscriptions()
    return [int(it["event"]["record_id"]) for it in listed("copy")["oldest_failed_deliveries"]]


@pytest.mark.parametrize("is_rebuilding", [False, True])
def test_a_refused_record_costs_no_other_and_its_next_state_replaces_it(copy, is_rebuilding):
    run_subscriptions(), copy.sql(PICKY)
    mended, deleted, skipped, kept = (order(13) for _ in range(4))
    order(4), Order.objects.filter(total=1).delete()
    if is_rebuilding:
        command("restart", "copy", "--from", "snapshot")
    assert sorted(refused()) == [mended.pk, deleted.pk, skipped.pk, kept.pk]
    assert (copy.totals, listed("copy")["state"]) == ([2, 4], "active")
    assert "unlucky" in listed("copy")["oldest_failed_deliveries"][0]["error"]
    Order.objects.filter(pk=mended.pk).update(total=14), deleted.delete()
    assert (refused(), copy.totals) == ([skipped.pk, kept.pk], [2, 4, 14])
    assert command("skip", "copy")["skipped_now"] == [f"shop.order {skipped.pk}"]
    copy.sql("DROP TRIGGER picky")
    assert (command("retry", "copy")["failed_deliveries"], copy.totals) == (0, [2, 4, 13, 14])


def test_past_the_most_failed_deliveries_it_stops_until_the_source_is_mended(copy, monkeypatch):
    monkeypatch.setattr(failed_deliveries, "MOST", 2)
    run_subscriptions(), copy.sql(PICKY), order(13, 13, 13)
    for total in (4, 5):
        with pytest.raises(Failure, match="over 2 failed deliveries"):
            run_subscriptions()
        order(total)
    assert (copy.totals, listed("copy")["state"]) == ([1, 2], "failing")
    Order.objects.filter(total=13).update(total=14), testing.events("sales"), run_subscriptions()
    assert (copy.totals, listed("copy")["state"]) == ([1, 2, 4, 5, 14, 14, 14], "active")


def test_a_retry_never_undoes_a_newer_state(copy, monkeypatch):
    run_subscriptions(), copy.sql(PICKY), order(13), refused()
    with monkeypatch.context() as patch:
        # As if it were killed after storing the page.
        patch.setattr(MirrorWorker, "remove", lambda *args: None)
        patch.setattr(MirrorWorker, "_retry_some", lambda self: False)
        Order.objects.filter(total=13).update(total=14), run_subscriptions()
    assert (copy.totals, listed("copy")["failed_deliveries"]) == ([1, 2, 14], 1)
    copy.sql("DROP TRIGGER picky"), run_subscriptions()
    assert (copy.totals, listed("copy")["failed_deliveries"]) == ([1, 2, 14], 0)


def test_restart_builds_it_anew(copy):
    run_subscriptions(), copy.sql("UPDATE records SET data = '{\"total\": 0}'")
    with pytest.raises(CommandError, match="only from: snapshot"):
        command("restart", "copy", "--from", "now")
    command("restart", "copy", "--from", "snapshot"), run_subscriptions()
    assert copy.totals == [1, 2]


def test_a_new_scope_rebuilds_its_copy_but_another_feeds_copy_is_not_taken_over(
    copy, feed, tmp_path
):
    def redeclare(path, **options):
        declared.clear(), feed.mirror("copy", path, **options), migrate()

    order(3, customer=(bob := Customer.objects.create(name="Bob"))), run_subscriptions()
    redeclare(copy.path, scope={"customer": bob.pk}), run_subscriptions()
    assert copy.totals == [3]
    redeclare(tmp_path / "new.db"), run_subscriptions()
    assert Copy(tmp_path / "new.db").totals == [1, 2, 3]
    redeclare(copy.path)
    with pytest.raises(ClientError, match="Use another destination"):
        run_subscriptions()
    with pytest.raises(CommandError, match="no failed delivery"):
        command("skip", "copy")
    assert copy.totals == [3]


def test_neither_a_test_run_nor_another_database_replaces_the_real_copy(copy, feed, monkeypatch):
    def run_as(origin):
        with monkeypatch.context() as patch:
            patch.delattr(mail, "outbox")
            patch.setattr(journal, "origin", lambda: origin)
            run_subscriptions()

    run_as("real")
    Order.objects.all().delete(), rotate()
    for other in (run_subscriptions, lambda: run_as("new")):
        with pytest.raises(ClientError, match="of database real"):
            other()
    declared.clear(), feed.mirror("copy", copy.path, scope={"customer": 0}), migrate()
    with pytest.raises(ClientError, match="restart"):
        run_as("new")
    assert copy.totals == [1, 2]
    command("restart", "copy", "--from", "snapshot"), run_as("new")
    assert copy.totals == []


def test_no_password_reaches_a_log_a_page_or_the_database(feed, admin_client, caplog):
    feed.mirror("copy", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db"), migrate()
    assert foreground.work(stored("copy"), lambda worker: worker.run())
    with pytest.raises(CommandError) as refusal:
        command("check", "copy")
    pages = (list_url(Subscription), page_url(stored("copy")), "/admin/")
    texts = [admin_client.get(url).text for url in pages] + [caplog.text, str(refusal.value)]
    texts += [str(Subscription.objects.values().get()), str(listed("copy"))]
    assert [("127.0.0.1" in it, "hunter2" in it) for it in texts] == [(True, False)] * len(texts)


@committing
def test_resume_gives_up_a_call_that_hangs(copy, start_runner, gate, monkeypatch):
    monkeypatch.setattr(leases, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(declared["copy"].destination, "load", gate)
    start_runner(), gate.wait(), eventually(lambda: stored("copy").is_stalled)
    try:
        command("resume", "copy"), eventually(lambda: copy.totals == [1, 2])
    finally:
        gate.open()
