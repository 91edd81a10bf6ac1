"""Batches, snapshots, restarts and skips, as a receiver on loopback gets them."""

from contextlib import suppress
from itertools import pairwise

import pytest
from django.core.management import CommandError
from django.db.models import F

from changes import testing
from changes.models import Event, Head
from changes.subscriptions import foreground
from changes.subscriptions.failures import Failure
from changes.testing import run_subscriptions
from changes.webhooks.models import Webhook
from changes.webhooks.worker import WebhookWorker
from tests.admin.forms import Form, page_url, verb_url
from tests.shop.models import Order
from tests.subscriptions.conftest import command, listed, order, rotate, totals
from tests.webhooks.conftest import URL
from tests.webhooks.conftest import command as webhook
from tests.webhooks.test_delivery import is_chain, verified


@pytest.fixture
def add(feed, receiver, settings):
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]

    def add(*options):
        it = receiver()
        it.added = webhook("add", feed.name, it.url, *options)
        return it

    return add


def send():
    with suppress(Failure):
        run_subscriptions()


def got(messages):
    """A total for each event, and a list of them for each batch."""
    kinds = {"feed.resync": lambda data: "resync", "feed.batch": totals}
    return [kinds.get(it["type"], lambda data: totals([data])[0])(it["data"]) for it in messages]


def is_sound(attempts):
    """Each is either the last one again, or has a new id and a higher sequence."""
    ids = [it["headers"]["webhook-id"] for it in attempts]
    return all(
        a["body"] == b["body"] if id in ids[: n + 1] else a["sequence"] < b["sequence"]
        for n, ((a, b), id) in enumerate(zip(pairwise(attempts), ids[1:], strict=True))
    )


def test_a_batch_is_retried_unchanged_whatever_has_come_since(add, feed):
    it = add("--batch", "3")
    it.script = [500]
    order(1, 2), send(), order(3, 4, 5, 6), send()
    assert got(it.attempts) == [[1, 2], [1, 2], [3, 4, 5], [6]]
    assert (is_sound(it.attempts), is_chain(it.taken)) == (True, True)
    assert [event for batch in it.items() for event in batch] == testing.events(feed)
    assert verified(it.taken[0], it.added["secret"])["type"] == "feed.batch"


def test_a_batch_whose_worker_died_before_the_answer_is_sent_again_unchanged(add, monkeypatch):
    it = add("--batch", "3")
    order(1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(WebhookWorker, "record", lambda *args: 1 / 0)
        send()
    order(2), send()
    assert (got(it.attempts), is_sound(it.attempts)) == ([[1], [1], [2]], True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [1, 2, 3, 1, "resync", 2, 3, 4]),
        (["--batch", "2"], [[1, 2], [3], [1], "resync", [2, 3], [4]]),
    ],
)
def test_the_snapshot_comes_first_and_after_each_resync(add, options, expected):
    first, _ = order(1), order(2)
    it, plain = add("--from", "snapshot", *options), add()
    order(3), send(), first.delete(), rotate(), send(), order(4), send()
    assert (got(it.attempts), got(plain.attempts)) == (expected, [3, 1, "resync", 4])
    assert (is_sound(it.attempts), is_chain(it.taken)) == (True, True)
    assert it.taken[0]["type"] == ("feed.batch" if options else "order.created")


@pytest.mark.parametrize("options", [[], ["--batch", "2"]])
def test_a_record_that_changes_between_two_tries_lends_no_other_its_sequence(add, options):
    order(1, 2)
    it = add("--from", "snapshot", *options)
    it.script = [504, 504]
    send(), send(), Order.objects.filter(total=1).update(total=3), testing.events("sales"), send()
    assert got(it.attempts) == ([[1, 2], [1, 2], [2], [3]] if options else [1, 1, 2, 3])
    assert is_sound(it.attempts)


def test_a_later_record_of_a_page_has_its_sequence_stored_before_it_is_sent(add):
    order(1, 2, 3)
    it = add("--from", "snapshot")
    it.script = [204, 504]
    send(), Order.objects.filter(total=2).update(total=4), testing.events("sales")
    assert Webhook.objects.get().sequence == it.attempts[-1]["sequence"]
    send()
    assert (got(it.attempts), is_sound(it.attempts)) == ([1, 2, 3, 4], True)


@pytest.mark.parametrize("options", [[], ["--batch", "2"]])
def test_the_sequence_rises_through_restarts(add, options):
    it = add(*options)
    order(1, 2), send()
    for start in ("start", "snapshot", "start"):
        it.script = [504]
        command("restart", it.added["id"], "--from", start), send()
        command("restart", it.added["id"], "--from", start), send()
    assert got(it.taken) == ([[1, 2]] if options else [1, 2]) * 4
    assert is_sound(it.attempts)


@pytest.mark.parametrize(
    ("options", "script", "expected"),
    [([], [204, 400, 400], [1, 3]), (["--batch", "5"], [400, 204, 400], [[1], [3]])],
)
def test_skip_passes_one_event(add, feed, options, script, expected):
    it = add(*options)
    it.script = script
    order(1, 2, 3), send()
    assert command("skip", it.added["id"])["skipped_now"] == [testing.events(feed)[1]["id"]]
    send()
    assert (got(it.taken), is_sound(it.attempts), is_chain(it.taken)) == (expected, True, True)


@pytest.mark.parametrize("epoch_starts", ["before a retry", "before the skip", "during the skip"])
def test_an_order_to_resync_is_never_skipped(add, admin_client, monkeypatch, epoch_starts):
    it = add()
    it.script = [500] * 3
    order(1, 2), send()
    # Its events are gone, so that the order comes next.
    Event.objects.all().delete(), Head.objects.update(pruned=F("position"), pruned_tag=F("tag"))
    if epoch_starts == "during the skip":
        monkeypatch.setattr(foreground, "check_skippable", lambda row: rotate())
    else:
        rotate(), epoch_starts == "before a retry" and send()
        assert "/do/skip/" not in admin_client.get(page_url(Webhook.objects.get())).text
    with pytest.raises(CommandError, match="never skipped"):
        command("skip", it.added["id"])
    it.script = []
    send()
    assert (got(it.taken), Webhook.objects.get().skipped) == (["resync"], [])


def test_wrong_options_are_refused_and_the_admin_has_them(add, admin_client):
    with pytest.raises(CommandError, match=r"no snapshot\. Choose from: now, start"):
        webhook("add", "notes", URL, "--from", "snapshot")
    for size in ("0", "10001"):
        with pytest.raises(CommandError, match="from 1 to 10000"):
            webhook("add", "sales", URL, "--batch", size)
    Form(admin_client, verb_url(Webhook, "create")).submit(
        feed="sales", url=URL, start="snapshot", batch=7
    )
    assert list(Webhook.objects.values_list("batch", "wants_snapshot")) == [(7, True)]


def test_the_rest_of_a_page_is_read_again_after_a_record_is_forgotten(feed, add, monkeypatch):
    it, record = add(), WebhookWorker.record
    key = order(1, 2, 777).pk
    Order.objects.filter(pk=key).delete()

    def forget_after_the_first(worker, *arguments):
        record(worker, *arguments)
        if len(it.taken) == 1:
            feed.forget(Order, key)

    monkeypatch.setattr(WebhookWorker, "record", forget_after_the_first)
    run_subscriptions()
    # It learns of that when it stores the next success.
    assert [item["data"].get("total") for item in it.items()] == [1, 2, None, None]


def test_a_batch_that_is_too_large_is_halved_and_one_event_is_named(add, feed):
    it = add("--batch", "5")
    it.script = [413, 204, 413, 413]
    order(1, 2, 3, 4, 5), send()
    assert got(it.attempts) == [[1, 2, 3, 4, 5], [1, 2], [3, 4], [3]]
    assert listed(it.added["id"])["failing_event"]["id"] == testing.events(feed)[2]["id"]
    send()
    assert (got(it.taken), is_chain(it.taken)) == ([[1, 2], [3], [4, 5]], True)
