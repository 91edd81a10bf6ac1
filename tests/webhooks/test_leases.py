"""One worker at a time, and when to try again."""

import pytest

from changes.errors import Refusal, UntrackedWrite
from changes.subscriptions import foreground
from changes.subscriptions.leases import Lease
from changes.utils import sql
from changes.utils.times import DAY, SECOND
from changes.webhooks import actions
from changes.webhooks.messages import Outcome
from changes.webhooks.models import Webhook
from notes.api.feed_view import NotesFeedView
from tests.support.environment import POSTGRES_URL
from tests.webhooks.conftest import URL, Attempt, answer, due


def attempt(webhook, outcome):
    _, now = answer(webhook, outcome)
    return (webhook.retry_at - now) / SECOND


def test_a_holder_that_was_replaced_moves_nothing(webhook, monkeypatch):
    monkeypatch.setattr("changes.subscriptions.leases.LEASE", DAY)
    first = Attempt(webhook)
    assert (Lease.take(Webhook, webhook.pk), due()) == (None, [])
    Webhook.objects.update(held_at=first.lease.now - DAY - SECOND)
    assert Lease.take(Webhook, webhook.pk)
    first.end(Outcome(204))
    assert (first.lease.is_held, Webhook.objects.get().cursor) == (False, webhook.cursor)


def test_retries_back_off_to_ten_minutes_and_three_days_pause_it(webhook):
    delays = [attempt(webhook, Outcome(500)) for _ in range(12)]
    longest = [min(2**n, 600) for n in range(12)]
    assert all(0.75 * most < it <= most for it, most in zip(delays, longest, strict=True))
    assert delays[-1] != delays[-2]
    assert attempt(webhook, Outcome(429, retry_after=5000)) == pytest.approx(5000, abs=1)
    assert (webhook.state, due()) == ("failing", [])

    Webhook.objects.update(failing_since=webhook.failing_since - 3 * DAY)
    attempt(webhook, Outcome(error="No answer"))
    assert (webhook.paused, webhook.position) == ("It has failed for three days.", 0)


def test_a_clock_that_was_set_back_holds_up_no_retry(webhook):
    attempt(webhook, Outcome(500))
    Webhook.objects.update(held_at=webhook.held_at + DAY, retry_at=webhook.retry_at + DAY)
    assert due() == [webhook.pk]


@pytest.mark.parametrize(
    ("feed", "url", "scope", "cause"),
    [
        ("nothing", URL, "", "no feed"),
        ("notes", "https://127.0.0.2/", "", "127.0.0.2 is not a public address"),
        ("notes", "https://2130706434/", "", "leads to 127.0.0.2"),
        ("notes", URL, "colour=red", "thread, topic, actor_id"),
        ("notes", URL, "thread=nothing", "no note"),
    ],
)
def test_a_webhook_that_could_not_work_is_refused(webhook, feed, url, scope, cause):
    with pytest.raises(Refusal, match=cause):
        actions.add(feed, url, scope=scope)
    assert Webhook.objects.count() == 1


def test_a_webhook_that_can_never_send_does_not_look_active(webhook, monkeypatch):
    monkeypatch.setattr(NotesFeedView, "items", lambda view, events: view.request)
    assert foreground.work(webhook, lambda worker: worker.run())
    webhook.refresh_from_db()
    assert (webhook.state, "request" in webhook.last_error) == ("failing", True)
    assert Webhook(feed="renamed").state == "no feed"
    with pytest.raises(UntrackedWrite, match="--exclude changes_webhooks"):
        webhook.save_base(raw=True)


@pytest.mark.skipif(bool(POSTGRES_URL), reason="needs SQLite")
def test_its_table_calls_no_function_that_an_untrusted_schema_forbids(db):
    [(table,)] = sql.run("SELECT sql FROM sqlite_master WHERE name = 'changes_webhook'")
    assert "JSON_VALID" not in table
