"""Readers keep what they have while a function's service is down or slow."""

import io
import threading

import pytest
from django.core.management import CommandError, call_command
from django.db import OperationalError
from django.test import Client
from django.urls import include, path

from changes import claims
from changes.feeds import Change
from changes.log import driver, due_work, heads, numbering, outages, reading, repairs, retries
from changes.log.baseline import baseline
from changes.models import Cause, Description, Epoch, Head, HeldRecord, OutboxRow
from changes.pipeline import batches, holds, timeouts
from changes.testing import events
from changes.utils import sql
from changes.utils.times import SECOND
from tests.admin.forms import Form, verb_url, words
from tests.changes.holding import held, later
from tests.changes.reading import Reader, payloads, verify
from tests.factories import CustomerFactory
from tests.shop.models import Customer, Invoice
from tests.support.waiting import eventually, in_thread

pytestmark = pytest.mark.django_db(transaction=True)
either_kind = pytest.mark.parametrize("snapshot", [False, True])
urlpatterns = [path("changes/", include("changes.monitoring"))]


class Shop:
    """A feed of invoices whose function calls `service`, unless the memo is "plain"."""

    def __init__(self, declare, count, **options):
        self.service, self.version, customer = int, 1, CustomerFactory()
        made = Invoice.objects.bulk_create(Invoice(customer=customer) for _ in range(count))
        self.ids = [it.pk for it in made]
        self.feed = declare(Invoice, self.describe, **options)
        self.reader = Reader(self.feed).skip()

    def describe(self, invoice, change):
        if invoice.memo != "plain":
            self.service()
        return Change(change, {"id": invoice.pk, "memo": invoice.memo, "version": self.version})

    def break_down(self):
        self.service = lambda: 1 / 0

    def recover(self):
        self.service = int
        later(self.feed)

    def is_untouched(self):
        return (self.reader.news(), Epoch.objects.count()) == ([], 1)


@pytest.fixture(autouse=True)
def no_retry_comes_by_itself(monkeypatch):
    monkeypatch.setattr(holds, "SHORTEST_DELAY", 200 * SECOND)


@pytest.fixture
def health(settings):
    def health():
        usual, settings.ROOT_URLCONF = settings.ROOT_URLCONF, __name__
        response = Client().get("/changes/health")
        settings.ROOT_URLCONF = usual
        return response.status_code, " ".join(response.json()["problems"])

    return health


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


@either_kind
def test_an_outage_deletes_nothing_and_is_reported(declare, health, admin_client, snapshot):
    shop = Shop(declare, 11, snapshot=snapshot)
    assert health() == (200, "")
    shop.break_down(), Invoice.objects.update(memo="paid")
    later(shop.feed, 3600)
    assert shop.is_untouched()
    status, problem = health()
    assert (status, "shop.invoice has been failing or slow" in problem) == (503, True)
    assert ("ZeroDivision" in problem, verify()[0]) == (False, problem)
    assert "Readers keep what they have of 11 records" in words(admin_client.get("/admin/"))

    shop.recover()
    assert shop.reader.told("id", "memo") == [("updated", id, "paid") for id in shop.ids]
    assert (health(), verify()) == ((200, ""), [])


@either_kind
def test_an_outage_that_ends_in_mid_retry_gives_up_nothing(declare, snapshot):
    shop, failures = Shop(declare, 14, snapshot=snapshot), [1, 2, 3]
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed, 3600)
    shop.service = lambda: failures and failures.pop() / 0
    later(shop.feed), later(shop.feed)
    assert (shop.reader.told(), Epoch.objects.count()) == ([("updated",)] * 14, 1)


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_snapshot_holds_no_record_whose_deletion_no_retry_could_describe(declare, is_shown):
    def describe(invoice, change):
        assert change != "deleted"
        return Change(change, {"id": invoice.pk}) if is_shown else None

    feed = declare(Invoice, describe, snapshot=True)
    Invoice.objects.create(customer=CustomerFactory()), events(feed)
    # As when a partition is dropped.
    Invoice.objects.all().delete(), OutboxRow.objects.all().delete()
    repairs.repair(feed.sources[0])
    assert [it["change"] for it in events(feed)] == ["created", "deleted"] * is_shown
    assert (held(), verify()) == ([], [])


def test_ten_records_whose_own_writes_raise_are_given_up_and_are_no_outage(declare, health):
    shop = Shop(declare, 10, snapshot=True)
    shop.break_down(), Invoice.objects.update(memo="paid")
    later(shop.feed, 59)
    assert (shop.is_untouched(), health()) == (True, (200, ""))
    later(shop.feed, 1)
    assert (sorted(shop.reader.told("id")), health()[0]) == (
        [("deleted", id) for id in shop.ids],
        200,
    )


@either_kind
@pytest.mark.parametrize("cause", ["a repair", "a related row", "a timeout"])
def test_only_a_records_own_write_that_raised_is_given_up(
    declare, health, monkeypatch, gate, snapshot, cause
):
    shop = Shop(declare, 1, snapshot=snapshot, related=["customer"])
    shop.break_down()
    shop.version = 2
    if cause == "a repair":
        repairs.repair(shop.feed.sources[0])
    elif cause == "a related row":
        Customer.objects.update(name="Ann")
    else:
        for limit in ("SECONDS", "LONG_SECONDS"):
            monkeypatch.setattr(timeouts, limit, 0.1)
        shop.service = gate.wait
        Invoice.objects.update(memo="paid")
    later(shop.feed, 3600), later(shop.feed, 3600)
    assert (shop.is_untouched(), len(held()), health()[0]) == (True, 1, 503)
    monkeypatch.setattr(timeouts, "LONG_SECONDS", 20)
    shop.recover()
    assert shop.reader.told("version") == [("updated", 2)]


def test_the_minute_counts_from_the_records_own_write(declare):
    shop = Shop(declare, 1, snapshot=True)
    shop.break_down(), repairs.repair(shop.feed.sources[0]), later(shop.feed, 3600)
    Invoice.objects.update(memo="paid"), later(shop.feed, 59)
    assert shop.is_untouched()
    later(shop.feed, 1)
    assert shop.reader.told() == [("deleted",)]


def give_up_by_command(client):
    with pytest.raises(CommandError, match="Problems found"):
        call_command("verify_feed", "--give-up", stdout=(out := io.StringIO()))
    assert "gave up on 12 held records" in out.getvalue()


def give_up_on_all(client):
    assert "12 records" in (form := Form(client, verb_url(HeldRecord, "give_up_all"))).text
    assert "Gave up on 12 records" in form.submit()


def give_up_on_ticked(client):
    form = Form(client, verb_url(list(HeldRecord.objects.all()), "give_up"))
    assert "Gave up on 12 records" in form.submit()


@pytest.mark.parametrize("give_up", [give_up_by_command, give_up_on_all, give_up_on_ticked])
def test_an_operator_gives_up_and_the_records_return(declare, admin_client, health, give_up):
    shop = Shop(declare, 12, snapshot=True)
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed)
    give_up(admin_client)
    assert (shop.reader.skip().copy, health()[0], Epoch.objects.count()) == ({}, 200, 1)
    shop.recover()
    assert sorted(shop.reader.told("id", "memo")) == [("created", id, "paid") for id in shop.ids]
    assert (verify(), OutboxRow.objects.count()) == ([], 0)


def test_giving_up_without_a_snapshot_starts_one_epoch(declare, admin_client):
    shop = Shop(declare, 12)
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed)
    form = Form(admin_client, verb_url(HeldRecord, "give_up_all"))
    assert f"{shop.feed.name} A new epoch" in form.text
    form.submit(), later(shop.feed)
    [epoch] = Epoch.objects.filter(feed=shop.feed.name)
    assert (epoch.started_by, "and 11 more" in epoch.reason, held()) == ("admin", True, [])


def test_the_command_gives_up_nothing_once_the_outage_has_ended(declare):
    shop = Shop(declare, 12)
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed)
    shop.service = int
    call_command("verify_feed", "--give-up", stdout=io.StringIO())
    assert (len(shop.reader.news()), Epoch.objects.count()) == (12, 1)


@either_kind
def test_a_retry_that_is_under_way_does_not_undo_giving_up(declare, snapshot):
    shop = Shop(declare, 1, snapshot=snapshot)
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed)

    def give_up_and_fail():
        shop.break_down()
        in_thread(outages.give_up, shop.feed, HeldRecord.objects.all(), "ann").result(20)
        raise ConnectionError

    shop.service = give_up_and_fail
    later(shop.feed)
    assert not HeldRecord.objects.filter(given_up_through=None)


def test_a_record_that_recovers_while_it_is_given_up_comes_back(declare, monkeypatch):
    shop = Shop(declare, 1, snapshot=True)
    shop.break_down(), repairs.repair(shop.feed.sources[0])
    settle = batches.Drafter._settle

    def recover_meanwhile(*arguments):
        monkeypatch.setattr(batches.Drafter, "_settle", settle)
        shop.service = int
        retries.make_due(HeldRecord.objects.all())
        retries.try_quick_ones(shop.feed)
        return settle(*arguments)

    def in_another_thread(*arguments):
        return in_thread(recover_meanwhile, *arguments).result(20)

    monkeypatch.setattr(batches.Drafter, "_settle", in_another_thread)
    outages.give_up(shop.feed, HeldRecord.objects.all(), "ann")
    assert shop.reader.told() == [("deleted",)]
    later(shop.feed)
    assert (shop.reader.told(), verify()) == ([("created",)], [])


@either_kind
@pytest.mark.parametrize("is_one_statement", [True, False])
def test_a_healthy_write_passes_any_number_of_slow_ones(
    declare, monkeypatch, gate, snapshot, is_one_statement
):
    monkeypatch.setattr(timeouts, "SECONDS", 0.4)
    monkeypatch.setattr(timeouts, "ALLOWANCE_SECONDS", 0.6)
    monkeypatch.setattr(numbering, "BATCH", 40)
    # So that a busy machine does not make the healthy record look slow.
    monkeypatch.setitem(retries.SHORT_TRIES, Cause.NOT_TRIED, 0.3)
    shop, calls = Shop(declare, 150, snapshot=snapshot), []
    shop.service = lambda: (calls.append(1), gate.wait(60))
    for ids in [shop.ids] if is_one_statement else [[id] for id in shop.ids]:
        Invoice.objects.filter(pk__in=ids).update(memo="paid")
    Invoice.objects.create(customer=Customer.objects.get(), memo="plain")
    numbering.number_all(shop.feed)
    assert len(calls) == 2
    retries.retry_some(shop.feed, [Cause.NOT_TRIED])
    page = reading.peek(shop.feed, shop.reader.cursor, limit=9)
    assert (len(page.events), len(calls) < 6) == (1, True)

    gate.set(), later(shop.feed)
    assert sorted(shop.reader.told("memo")) == [("created", "plain"), *[("updated", "paid")] * 150]
    assert (Epoch.objects.count(), verify()) == (1, [])


def test_slow_writes_within_their_limit_count_too_and_other_models_go_on(declare, monkeypatch):
    monkeypatch.setattr(timeouts, "SLOW_SECONDS", 0.05)
    monkeypatch.setattr(timeouts, "ALLOWANCE_SECONDS", 0.3)
    shop = Shop(declare, 12, append_only=True)
    shop.feed.track(Customer)(lambda it, change: Change(change, {"id": "customer"}))
    call_command("migrate", verbosity=0), shop.reader.skip()
    shop.service = lambda: threading.Event().wait(0.2)
    Invoice.objects.update(memo="paid"), CustomerFactory()
    monkeypatch.setitem(retries.SHORT_TRIES, Cause.NOT_QUICK, 0.04)
    monkeypatch.setattr(due_work, "start", lambda *arguments: False)
    numbering.number_all(shop.feed)
    assert len(held()) > 6
    assert shop.reader.told("id")[-1] == ("created", "customer")
    shop.service = int
    assert sum(it["data"].get("memo") == "paid" for it in events(shop.feed)) >= 11


def test_a_retry_does_not_bring_back_an_allowance_that_was_spent(declare):
    shop = Shop(declare, 1, snapshot=True)
    shop.break_down(), Invoice.objects.update(memo="paid"), numbering.number_all(shop.feed)
    Head.objects.update(slow_seconds={"shop.invoice": 99})

    def end_the_backlog():
        shop.service = int
        in_thread(lambda: heads.revise(shop.feed.name, slow_seconds={})).result(20)

    shop.service = end_the_backlog
    later(shop.feed)
    Invoice.objects.update(memo="sent"), numbering.number_all(shop.feed)
    assert held() == []


def test_a_record_that_may_not_be_given_up_yet_is_reported(declare, health):
    shop = Shop(declare, 1)
    Head.objects.update(dropped_at=sql.clock())
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed, 300)
    assert (shop.is_untouched(), health()[0]) == (True, 503)


def test_the_command_waits_for_a_retry_that_another_process_has_claimed(declare, monkeypatch):
    shop = Shop(declare, 12, snapshot=True)
    shop.break_down(), Invoice.objects.update(memo="paid"), later(shop.feed)
    shop.service = int
    monkeypatch.setattr(retries, "PASS_SECONDS", 0.1)
    monkeypatch.setattr(numbering, "CLAIM", 600 * SECOND)
    claim = claims.claimed(f"retry {shop.feed.name} RAISED", numbering.CLAIM, 1)
    with claim, pytest.raises(CommandError, match="still waiting for a retry"):
        call_command("verify_feed", "--give-up", stdout=io.StringIO())
    later(shop.feed)
    assert shop.reader.told() == [("updated",)] * 12


@pytest.mark.parametrize("cause", [Cause.RAISED, Cause.SLOW])
def test_a_retry_begins_with_the_records_that_the_last_did_not_reach(declare, monkeypatch, cause):
    shop = Shop(declare, 3)
    shop.break_down(), Invoice.objects.update(memo="paid"), numbering.number_all(shop.feed)
    monkeypatch.setattr(driver, "SECONDS", -1)
    HeldRecord.objects.update(cause=cause, retry_at=2 * SECOND)
    HeldRecord.objects.filter(row_id=shop.ids[-1]).update(retry_at=SECOND)
    shop.service = int
    retries.retry_some(shop.feed, [cause])
    assert [
        it["data"]["id"] for it in payloads(reading.peek(shop.feed, shop.reader.cursor, limit=9))
    ] == shop.ids[-1:]


def test_a_retry_outlasts_a_write_to_a_record_that_it_did_not_reach(declare, monkeypatch):
    shop = Shop(declare, 2, snapshot=True)
    shop.break_down(), Invoice.objects.update(memo="paid"), numbering.number_all(shop.feed)
    monkeypatch.setattr(driver, "SECONDS", -1)

    def write_the_other():
        shop.service = int
        other = Invoice.objects.filter(pk=shop.ids[1])
        in_thread(lambda: (other.update(memo="sent"), numbering.number_all(shop.feed))).result(20)

    shop.service = write_the_other
    retries.make_due(HeldRecord.objects.all()), retries.retry_some(shop.feed, [Cause.RAISED])
    assert held() == []


def test_code_that_is_not_in_charge_does_not_go_on_retrying(declare, monkeypatch):
    shop = Shop(declare, 1)
    shop.break_down(), Invoice.objects.update(memo="paid"), numbering.number_all(shop.feed)
    retries.make_due(HeldRecord.objects.all()), Head.objects.update(code="other")
    monkeypatch.setattr(retries, "PASS_SECONDS", 600)
    in_thread(retries.try_quick_ones, shop.feed).result(20)
    assert len(held()) == 1


@pytest.fixture
def nothing_is_tried(monkeypatch):
    """As if slow writes had used up the allowance of every backlog."""
    return lambda: monkeypatch.setattr(
        timeouts.TimeLimit, "is_spent", lambda it, source: it.lost is not None
    )


def test_a_new_untried_write_is_retried_though_many_calls_hang(
    declare, monkeypatch, nothing_is_tried
):
    shop = Shop(declare, 2)
    nothing_is_tried(), monkeypatch.setattr(retries, "MANY_ABANDONED", 0)
    Invoice.objects.update(memo="paid"), numbering.number_all(shop.feed)
    HeldRecord.objects.filter(row_id=shop.ids[0]).update(since=1)
    retries.try_quick_ones(shop.feed)
    assert held() == [str(shop.ids[0])]


def test_a_good_write_is_found_behind_many_bad_ones_that_were_not_tried(
    declare, monkeypatch, nothing_is_tried
):
    shop = Shop(declare, 1, snapshot=True)
    nothing_is_tried(), shop.break_down(), monkeypatch.setattr(retries, "WRITES", 3)
    for memo in ["bad"] * 4 + ["plain"]:
        Invoice.objects.update(memo=memo)
    later(shop.feed)
    assert shop.reader.told("memo") == [("updated", "plain")]


def test_a_fill_that_was_not_tried_is_done_by_its_retry(declare, nothing_is_tried):
    shop = Shop(declare, 1, snapshot=True)
    Description.objects.filter(feed=shop.feed.name).delete()
    nothing_is_tried(), list(baseline(shop.feed.sources[0])), later(shop.feed)
    assert verify() == []


def test_quick_retries_do_not_wait_for_a_slow_one(declare, monkeypatch, gate):
    shop, calls = Shop(declare, 2, snapshot=True), []
    shop.break_down(), Invoice.objects.update(memo="paid"), numbering.number_all(shop.feed)
    slow, quick = (HeldRecord.objects.filter(row_id=id) for id in shop.ids)
    shop.service = lambda: (calls.append(1), gate.wait(60))
    slow.update(cause=Cause.SLOW), retries.make_due(slow)
    eventually(lambda: shop.reader.skip() and calls)
    shop.service = int
    retries.make_due(quick)
    assert eventually(lambda: shop.reader.told("id")) == [("updated", shop.ids[1])]
    gate.set()


def test_the_health_check_reports_a_database_that_is_away(declare, health, monkeypatch):
    def fail(feed):
        raise OperationalError("password for user shop")

    monkeypatch.setattr(reading, "peek", fail)
    status, problem = health()
    assert (status, "cannot be read" in problem, "password" in problem) == (503, True, False)
