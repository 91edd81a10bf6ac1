"""The admin, the command and the metrics say what will be sent, and what went wrong when."""

from datetime import timedelta

import pytest

from changes.admin.markup import moment
from changes.log import pruning
from changes.models import Event, Head
from changes.monitoring.prometheus import Collector
from changes.recovery import epochs
from changes.subscriptions.actions import pause
from changes.utils.times import SECOND, format_time, time_of
from changes.webhooks import actions
from changes.webhooks.messages import Outcome
from changes.webhooks.models import Webhook
from notes.feeds import feed
from tests.admin.forms import Form, list_url, page_url, verb_url, words
from tests.factories import StaffFactory
from tests.support.api import identities
from tests.webhooks.conftest import URL, answer, command

OLDER_FIRST = "It gets the events from before the new epoch, and then an order to resync."
ONLY_A_RESYNC = "Only an order to resync will be sent"


def metrics():
    return {
        it.name.removeprefix("feedsite_webhook_"): it.samples[0].value
        for it in Collector(may_fail=True).collect()
        if "webhook" in it.name
    }


def rotate(monkeypatch=None):
    epochs.rotate(by="test", reason="a drill")


def outlive(monkeypatch):
    monkeypatch.setattr(feed, "retention", timedelta(microseconds=1))


def prune(monkeypatch):
    with monkeypatch.context() as patch:
        outlive(patch)
        assert sum(pruning.prune(feed))


def go_back(monkeypatch):
    Head.objects.filter(feed="notes").update(position=1)


def replace_history(monkeypatch):
    Event.objects.update(tag=1)


@pytest.fixture
def paused(webhook, alice):
    """With six notes to send."""
    answer(webhook, Outcome(204)), pause(webhook, "A test.")
    [alice.post() for _ in range(6)], identities()
    return webhook


@pytest.mark.parametrize(
    ("expire", "cause"),
    [
        (outlive, "retention"),
        (prune, "oldest event still kept"),
        (go_back, "past the head"),
        (replace_history, "history does not hold"),
    ],
)
def test_each_says_that_only_a_resync_will_be_sent(
    paused, admin_client, monkeypatch, expire, cause
):
    expire(monkeypatch)
    form = Form(admin_client, verb_url(paused, "resume"))
    for text in (words(admin_client.get(page_url(paused))), form.text):
        assert (ONLY_A_RESYNC in text, cause in text) == (True, True)
        assert ("6 events" in text, "where it stopped" in text) == (False, False)
    assert "An order to resync comes next" in words(admin_client.get(list_url(Webhook)))
    [listed] = command("list")["webhooks"]
    assert (listed["lag_events"], metrics()["lag_events"], metrics()["resync"]) == (0, 0, 1)

    assert f"Resumed the webhook {paused}. {ONLY_A_RESYNC}" in form.submit()
    message, _ = answer(paused, Outcome(204))
    assert (message.type, listed["resync_because"] in message.data) == ("feed.resync", True)


def test_a_resume_page_from_before_a_rotation_asks_again(paused, admin_client):
    form = Form(admin_client, verb_url(paused, "resume"))
    assert "from where it stopped" in form.text
    assert "6 events behind, for" in words(admin_client.get(page_url(paused)))
    assert (metrics()["lag_events"], metrics()["resync"]) == (6, 0)
    rotate()
    assert (OLDER_FIRST in form.submit(), Webhook.objects.get().state) == (True, "paused")
    assert (metrics()["lag_events"], metrics()["resync"]) == (6, 1)
    assert metrics()["lag_seconds"] > 0


def test_an_order_to_resync_counts_until_it_is_taken(webhook, alice, admin_client):
    answer(webhook, Outcome(204)), rotate(), answer(webhook, Outcome(500))
    assert (metrics()["resync"], metrics()["lag_seconds"] > 0) == (1, True)
    alice.post(), identities()
    assert "will be sent, and then 1 event." in words(admin_client.get(page_url(webhook)))
    answer(webhook, Outcome(204))
    [listed] = command("list")["webhooks"]
    assert (listed["resync_because"], listed["lag_events"]) == (None, 1)


def test_a_retry_and_an_error_have_their_dates(webhook, admin_client):
    answer(webhook, Outcome(429, retry_after=24 * 3600))
    failed, retry = time_of(webhook.attempts[0][0]), time_of(webhook.retry_at)
    assert retry - failed == timedelta(days=1)
    for url in (page_url(webhook), list_url(Webhook)):
        text = words(admin_client.get(url))
        assert f"The next try is due at {moment(retry)}." in text
        assert f"{moment(failed)}: HTTP 429" in text
    [listed] = command("list")["webhooks"]
    assert [listed["last_error_at"], listed["retry_at"]] == [*map(format_time, (failed, retry))]
    assert metrics()["retry_seconds"] == webhook.retry_at / SECOND

    answer(webhook, Outcome(204))
    Webhook.objects.update(attempts=[])
    assert f"Last error {moment(failed)}: HTTP 429" in words(admin_client.get(page_url(webhook)))
    assert (metrics()["last_error_seconds"], metrics()["retry_seconds"]) == (failed.timestamp(), 0)


def test_the_status_page_has_those_that_are_not_active(webhook, admin_client, client):
    gone, copied, _ = (actions.add("notes", f"{URL}/{n}", start="start") for n in range(3))
    answer(webhook, Outcome(error="<b>No</b>")), answer(gone, Outcome(410))
    Webhook.objects.filter(pk=copied.pk).update(identity="another")

    page = admin_client.get("/admin/").text
    assert (page.count(" is failing."), page.count("is behind, and is paused.")) == (1, 2)
    for part in (page_url(webhook), "&lt;b&gt;No", "answered 410", "is a copy"):
        assert part in page
    rotate()
    coming = "An order to resync comes"
    assert (page.count(coming), admin_client.get("/admin/").text.count(coming)) == (0, 4)
    client.force_login(StaffFactory(permissions=["view_event"]))
    text = words(client.get("/admin/"))
    assert ("never-sent" in text, "Everything shown here is in step" in text) == (False, True)


@pytest.mark.parametrize("url", ["/admin/", "/admin/changes/event/status/"])
def test_the_status_page_shows_a_failing_webhook(webhook, admin_client, url):
    answer(webhook, Outcome(500))
    assert f'<a href="{page_url(webhook)}">' in admin_client.get(url).text
