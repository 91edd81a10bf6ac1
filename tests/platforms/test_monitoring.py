"""The engine's health check and metrics, and the lag that they rest on."""

import re

import pytest
from django.db import transaction
from django.db.models import F
from django.urls import include, path
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from changes.log import liveness
from changes.models import Event, OutboxRow
from changes.monitoring.prometheus import Collector
from changes.subscriptions.lag import Backlog
from changes.subscriptions.models import Subscription
from changes.testing import events, run_subscriptions
from changes.utils import sql
from changes.utils.times import SECOND
from tests.shop.models import Order
from tests.subscriptions.conftest import command, committing, listed, order, subscribe
from tests.support.api import postgres_only
from tests.support.databases import another_connection
from tests.support.environment import ROOT

pytestmark = [committing, pytest.mark.urls(__name__)]
urlpatterns = [path("changes/", include("changes.monitoring"))]


def wait(seconds):
    """Makes the backlog's commits, and each subscription's last run, so much older."""
    age = seconds * SECOND
    Subscription.objects.update(held_at=F("held_at") - age)
    OutboxRow.objects.update(written=F("written") - age)


def problems(client):
    response = client.get("/changes/health")
    found = response.json()["problems"]
    assert (response.status_code, response.json()["status"]) == (
        (503, "failing") if found else (200, "ok")
    )
    return " ".join(found)


def test_lag_counts_from_the_commit_in_the_backlog_and_after_it(feed):
    subscribe(feed), order(1, 2), wait(100)
    for _ in ("waiting", "numbered"):
        shown = listed("it")
        assert (shown["lag_events"], shown["lag_seconds"] >= 100) == (2, True)
        events(feed)
    run_subscriptions()
    assert (listed("it")["lag_events"], listed("it")["lag_seconds"]) == (0, 0)


@postgres_only
def test_the_time_before_a_commit_is_no_lag(feed):
    subscribe(feed), order(1), run_subscriptions()
    with transaction.atomic():
        order(2), sql.run("SELECT pg_sleep(1.1)")
        before_commit = sql.clock()
    assert Backlog(feed).committed_at >= before_commit
    events(feed)
    assert Event.objects.filter(feed="sales").latest("position").committed_at >= before_commit


def test_health_fails_only_for_work_that_nothing_has_run(feed, client, settings):
    subscribe(feed), wait(100)
    assert problems(client) == ""
    order(1)
    assert problems(client) == ""
    order(2), run_subscriptions(), order(3), wait(100)
    assert "The function it has work" in problems(client)
    assert "upkeep is running" in problems(client)
    command("pause", "it")
    assert problems(client) == ""
    command("resume", "it"), wait(100)
    settings.SECRET_KEY = "staging"
    assert "is a copy" in problems(client)
    Subscription.objects.update(declaration="other")
    assert "Run migrate" in problems(client)
    Subscription.objects.update(retry_at=sql.clock() + 60 * SECOND)
    assert problems(client) == ""


def test_health_keeps_a_database_error_to_the_log(feed, client, caplog):
    sql.run("ALTER TABLE changes_subscription RENAME TO mislaid")
    try:
        assert problems(client) == "The feeds cannot be read. The server's log has the cause."
    finally:
        sql.run("ALTER TABLE mislaid RENAME TO changes_subscription")
    assert "changes_subscription" in caplog.text


@postgres_only
def test_health_does_not_wait_long_for_a_lock(feed, client, monkeypatch):
    monkeypatch.setattr("changes.monitoring.problems.LOCK_SECONDS", 0.05)
    with another_connection() as other, other.transaction():
        other.execute("LOCK changes_head; SET LOCAL idle_in_transaction_session_timeout = '30s'")
        assert "cannot be read" in problems(client)


def test_metrics_need_the_token_and_have_all_that_the_manual_alerts_on(feed, client, settings):
    assert client.get("/changes/metrics").status_code == 404
    settings.CHANGES_METRICS_TOKEN = "t0ken"
    for wrong in ("", "Bearer t0ke", "Basic t0ken", "Bearer t\xf6ken"):
        assert client.get("/changes/metrics", headers={"Authorization": wrong}).status_code == 401
    feed.on("handler", Order)(print), subscribe(feed), order(1), liveness.record()
    text = client.get("/changes/metrics", headers={"Authorization": "Bearer t0ken"}).text
    values = {
        (it.name, *it.labels.values()): it.value
        for family in text_string_to_metric_families(text)
        for it in family.samples
    }
    assert values["feedsite_backlog", "sales"] == 1
    assert values["feedsite_upkeep_seen_seconds",] == liveness.last_seen() / SECOND > 0
    alerts = (ROOT / "docs/engine/production.md").read_text().partition("### What to alert on")[2]
    assert set() < set(re.findall(r"feedsite_\w+", alerts)) <= {name for name, *_ in values}


def test_the_collector_joins_a_projects_registry_with_no_query(feed, django_assert_num_queries):
    with django_assert_num_queries(0):
        (registry := CollectorRegistry(auto_describe=True)).register(Collector())
    subscribe(feed), order(1, 2)
    labels = {"subscription": "it", "kind": "function", "feed": "sales", "state": "active"}
    assert registry.get_sample_value("feedsite_subscription_lag_events", labels) == 2
    sql.run("ALTER TABLE changes_subscription RENAME TO mislaid")
    try:
        assert list(registry.collect()) == []
    finally:
        sql.run("ALTER TABLE mislaid RENAME TO changes_subscription")
