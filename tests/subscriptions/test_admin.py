"""One list, one section of the status page and one set of metrics for the three kinds."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from changes.errors import Refusal
from changes.log import cursors
from changes.monitoring.prometheus import Collector
from changes.subscriptions import foreground
from changes.subscriptions.declarations import declared
from changes.subscriptions.models import Subscription
from changes.testing import events, run_subscriptions
from changes.webhooks import actions
from changes.webhooks.admin import WebhookAdmin
from changes.webhooks.models import Webhook
from tests.admin.forms import Form, list_url, listed, page_url, verb_url, words
from tests.factories import StaffFactory
from tests.subscriptions.conftest import command, order, stored, subscribe
from tests.subscriptions.test_functions import fail_at, fails, noted
from tests.webhooks.conftest import URL


@pytest.fixture
def kinds(feed, settings, tmp_path):
    """One of each, with three events to get. The function fails at the second."""
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]
    feed.mirror("copy", tmp_path / "copy.db"), subscribe(feed, "my_function", fail_at(2))
    webhook = actions.add(feed.name, URL)
    run_subscriptions("copy"), order(1, 2, 3), fails("my_function")
    return [stored("copy"), stored("my_function"), webhook]


def test_the_list_has_each_kind_that_the_user_may_see(kinds, admin_client, client):
    page = admin_client.get(list_url(Subscription))
    assert all(f'href="{page_url(it)}"' in page.text for it in kinds)
    assert (words(page).count("s behind"), "ValueError: 'Bad total 2'" in words(page)) == (3, True)
    assert listed(admin_client, Subscription, q="never-sent") == kinds[2:]
    assert [it["kind"] for it in command("list")["subscriptions"]] == [it.kind for it in kinds]
    client.force_login(StaffFactory(permissions=["view_subscription"]))
    assert listed(client, Subscription) == kinds[:2]
    assert "Pause" not in words(client.get(page_url(kinds[0])))


def test_webhooks_go_on_to_further_pages_and_lists_count_few_events(
    kinds, admin_client, monkeypatch
):
    monkeypatch.setattr(WebhookAdmin, "list_per_page", 1)
    newer = actions.add("sales", f"{URL}/2", start="snapshot")
    with CaptureQueriesContext(connection) as queries:
        assert listed(admin_client, Subscription) == [*kinds[:2], newer]
        assert listed(admin_client, Subscription, before=newer.pk) == kinds[2:]
        assert listed(admin_client, Webhook) == [newer]
    counts = [it["sql"] for it in queries if "COUNT(" in it["sql"]]
    assert {re.search(r"LIMIT (\d+)\) subquery$", it)[1] for it in counts if "_event" in it} == {
        "1000"
    }


def test_each_kind_has_the_same_verbs(kinds, admin_client):
    for row in kinds:
        url = page_url(row).replace("/change/", "/do/{}/")
        for verb, state in [("pause", "paused"), ("resume", "active")]:
            Form(admin_client, url.format(verb)).submit(), row.refresh_from_db()
            assert row.state == state
        done = Form(admin_client, url.format("restart")).submit(start="snapshot")
        row.refresh_from_db()
        assert (f"Restarted the {row.kind}" in done, cursors.decode(row.cursor)[0].place < 0) == (
            True,
            True,
        )
    assert "only from: snapshot" in Form(admin_client, verb_url(kinds[0], "restart")).submit(
        start="now"
    )


def test_skip_and_remove(kinds, feed, admin_client):
    url, second = page_url(kinds[1]).replace("/change/", "/do/{}/"), events(feed)[1]["id"]
    assert f"Skipped {second}" in Form(admin_client, url.format("skip")).submit()
    assert noted() == ["1"]
    assert f"admin {second} ValueError" in words(admin_client.get(page_url(kinds[1])))
    del declared["my_function"]
    assert "no longer declared" in words(admin_client.get("/admin/"))
    assert "Removed the function" in Form(admin_client, url.format("remove")).submit()
    assert Subscription.objects.count() == 1


@pytest.mark.parametrize("batch", [1, 100])
def test_skip_does_nothing_once_another_event_is_the_one_that_fails(feed, admin_client, batch):
    consumer = subscribe(feed, "it", fail_at(1), batch=batch)
    order(1, 2), fails("it")
    form = Form(admin_client, verb_url(row := stored("it"), "skip"))
    consumer.action = fail_at(2)
    fails("it")
    assert "This page was out of date" in form.submit()
    with pytest.raises(Refusal, match="no longer fails as it did"):
        foreground.skip(row, "a command that read it earlier")
    assert stored("it").skipped == []
    assert f"Skipped {events(feed)[1]['id']}" in form.submit()


def test_the_status_page_and_the_metrics(kinds, admin_client):
    command("pause", kinds[2].pk)
    page = admin_client.get("/admin/")
    assert "The function my_function is failing. The webhook" in words(page)
    assert "is behind, and is paused." in words(page)
    assert [page_url(it) in page.text for it in kinds] == [True, True, True]
    families = {it.name: it.samples for it in Collector(may_fail=True).collect()}
    lags = families["feedsite_subscription_lag_events"]
    assert [(it.labels["kind"], it.labels["state"], it.value) for it in lags] == [
        ("mirror", "active", 3),
        ("function", "failing", 2),
        ("webhook", "paused", 3),
    ]
    assert len(families["feedsite_webhook_lag_events"]) == 1
