"""A message's `sequence`, and the manual's receiver that relies on it."""

import json
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import standardwebhooks

from changes.recovery import epochs
from changes.utils import sql
from changes.utils.times import DAY
from changes.webhooks.messages import Outcome
from changes.webhooks.models import Webhook
from tests.support.docs import code_blocks
from tests.support.receiver import LOOPBACK
from tests.webhooks.conftest import Attempt


def send(status=204):
    """The body of the next message, which gets this answer."""
    (attempt := Attempt(Webhook.objects.get())).end(Outcome(status))
    return attempt.body


def rotate():
    epochs.rotate(by="test", reason="a drill")


def rises(*messages):
    sequences = [message["sequence"] for message in messages]
    return sequences == sorted(set(sequences))


@pytest.mark.parametrize("clock_went_back", [False, True])
def test_it_rises_across_resyncs_and_is_the_same_on_each_retry(webhook, alice, clock_went_back):
    if clock_went_back:
        Webhook.objects.update(sequence=sql.clock() + DAY)
    assert (unanswered := send(500)) == send(500)
    rotate()
    assert send() == unanswered
    assert send(500) == (resync := send())
    alice.post(), alice.post()
    assert rises(unanswered, resync, send(), send())


def test_an_order_to_resync_that_a_restore_brings_back_gives_way_to_a_new_one(webhook, alice):
    send(), rotate(), send(500)
    backup = Webhook.objects.get()
    resync = send()
    alice.post()
    event = send()
    backup.save(), rotate()
    again, new = send(), send()
    assert (again["data"], new["type"], rises(resync, event, new)) == (
        event["data"],
        "feed.resync",
        True,
    )


def test_an_order_to_resync_that_release_0_2_stored_is_sent(webhook):
    pending_resync = [
        "resync_1",
        "feed.resync",
        "2026-12-31T20:39:49.041Z",
        '{"code":"x"}',
        webhook.cursor,
    ]
    Webhook.objects.update(pending_resync=json.dumps(pending_resync), sequence=1)
    message = send()
    assert (message["data"], message["sequence"]) == ({"code": "x"}, 1)


@pytest.mark.parametrize("options", [[], ["--exact"]])
@pytest.mark.portable
def test_restore_does_not_set_it_back(make_node, tmp_path, options):
    node = make_node(**LOOPBACK)
    node.webhook("add", "notes", "http://127.0.0.1:9/never-sent")
    node.run("backup", tmp_path / "backup")
    node.sql(f"UPDATE changes_webhook SET sequence = {2**52}")
    node.run("restore", tmp_path / "backup", "--no-input", *options)
    assert node.sql("SELECT sequence FROM changes_webhook") == [(2**52,)]


def test_the_manuals_receiver_drops_what_arrives_late(webhook, alice):
    done = []
    manual = {
        "SECRET": webhook.secret,
        "lock": threading.Lock(),
        "saved": SimpleNamespace(sequence=0, cursor=None),
        "handle": done.append,
        "reload_everything": lambda: done.append("reload"),
    }
    exec(*code_blocks("engine/webhooks.md", "python"), manual)

    def receive(message):
        body, now = json.dumps(message), datetime.now(UTC)
        headers = {
            "webhook-id": "id",
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(webhook.secret).sign("id", now, body),
        }
        manual["receive"](body, headers)

    alice.post()
    timed_out, first, second = send(504), send(), send()
    rotate()
    resync = send()
    alice.post()
    third = send()
    for message in (first, second, second, timed_out, resync, timed_out, third, resync):
        receive(message)
    assert done == [first["data"], second["data"], "reload", third["data"]]
