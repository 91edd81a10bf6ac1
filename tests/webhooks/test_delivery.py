"""Real servers, and receivers on loopback."""

import json
import os
import random
import signal
import subprocess
from contextlib import suppress
from itertools import pairwise

import standardwebhooks

from tests.changes.test_own_models import BEFORE_THE_FEED
from tests.faults.test_takebacks import snapshot
from tests.support.project import manual
from tests.support.receiver import LOOPBACK
from tests.support.waiting import eventually

ADD = """
import json
from changes.webhooks import actions
print(json.dumps([actions.add("notes", url, start="start").pk for url in %r]))
"""
PUBLISH = """
from notes import accounts, actions
author = accounts.register()[0]
[actions.publish(author, body="text") for _ in range(400)]
"""


def add(node, *receivers):
    return json.loads(node.python(ADD % [it.url for it in receivers]).stdout)


def verified(message, secret):
    return standardwebhooks.Webhook(secret).verify(message["body"], message["headers"])


def is_chain(messages):
    return all(a["cursor"] == b["previous_cursor"] for a, b in pairwise(messages))


def test_bad_receivers_lose_nothing_and_delay_no_other(make_node, receiver):
    node = make_node(**LOOPBACK, FEEDSITE_METRICS_TOKEN="token")
    node.patch("from changes.webhooks import sender; sender.ANSWER_SECONDS = 600").start()
    good, target = receiver(), receiver()
    flaky = [
        receiver(500, (503, ("Retry-After", "1"))),
        receiver((307, ("Location", target.url))),
        receiver(usually="endless"),
    ]
    gone, hanging = receiver(204, 410), [receiver("hang") for _ in range(20)]
    gone_id, *_ = add(node, gone, *flaky, *hanging)
    added = node.webhook("add", "notes", good.url, "--scope", "topic=T")
    auth = node.register()
    for topic in "txt":
        node.post(auth, topic=topic)
    items = node.items()[0]

    assert good.has(node.items(topic="t")[0])
    first = verified(good.taken[0], added["secret"])
    assert first.keys() == {"type", "sequence", "timestamp", "data", "cursor", "previous_cursor"}
    assert good.taken[0]["path"] == "/hook;a=1?b=2"
    assert (first["type"], first["timestamp"]) == ("note", items[0]["occurred_at"])
    assert node.items(topic="t", since=first["cursor"])[0] == items[2:]
    assert all(it.has(items) and is_chain(it.taken) for it in flaky)
    assert len({message["headers"]["webhook-id"] for message in flaky[0].attempts[:3]}) == 1
    eventually(lambda: all(it.attempts for it in hanging))
    assert (target.attempts, {len(it.attempts) for it in hanging}) == ([], {1})

    eventually(lambda: f"{gone_id} is paused" in node.log.read_text())
    listed = {it["id"]: it for it in node.webhook("list")["webhooks"]}
    assert (listed[gone_id]["state"], listed[gone_id]["lag_events"]) == ("paused", 2)
    assert "whsec" not in json.dumps(listed)
    metrics = node.http.get("/metrics", headers={"Authorization": "Bearer token"}).text
    assert f'lag_events{{feed="notes",state="paused",webhook="{gone_id}"}} 2.0' in metrics
    node.webhook("resume", gone_id)
    assert gone.has(items)

    # Both secrets sign for a day.
    rolled = node.webhook("roll-secret", added["id"])
    node.post(auth, topic="t")
    assert good.has(node.items(topic="t")[0])
    assert verified(good.taken[-1], rolled["secret"]) == verified(good.taken[-1], added["secret"])
    # No receiver holds up the shutdown.
    node.stop()


def test_a_receiver_that_hangs_or_has_left_the_allowed_network_is_tried_again(make_node, receiver):
    node, slow = make_node(**LOOPBACK), receiver("hang")
    add(node, slow)
    node.variables["FEEDSITE_WEBHOOK_NETWORKS"] = "127.0.0.2"
    node.post(node.start().register())
    eventually(lambda: "127.0.0.1 is not a public address" in node.log.read_text())
    node.stop()
    assert slow.attempts == []

    node.variables |= LOOPBACK
    node.patch("from changes.webhooks import sender; sender.ANSWER_SECONDS = 0.5").start()
    assert slow.has(node.items()[0])
    assert node.webhook("list")["webhooks"][0]["last_error"].endswith(" in 0.5 s.")


def test_four_workers_that_are_killed_deliver_every_event_in_order(make_node, receiver):
    node, dice, it = make_node(**LOOPBACK), random.Random(1), receiver()
    node.patch("from changes.subscriptions import leases; leases.LEASE = 1_500_000").start(
        "--workers", 4
    )
    node.python(PUBLISH)
    items = node.items()[0]
    add(node, it)
    for count in (50, 150, 250):
        eventually(lambda: len(it.taken) > count, 60)  # noqa: B023
        for worker in dice.sample(workers := node.workers(), len(workers) - (count == 150)):
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
    assert it.has(items)
    # Only the message that was under way comes again.
    assert all(a["cursor"] in (b["cursor"], b["previous_cursor"]) for a, b in pairwise(it.taken))
    assert len(it.taken) <= len(items) + 3


def test_after_a_restore_receivers_are_told_to_resync_and_what_was_ended_stays_so(
    make_node, receiver, tmp_path
):
    node = make_node(**LOOPBACK).start()
    kept, removed, paused, rolled, newer = receivers = [receiver() for _ in range(5)]
    ids = add(node, *receivers[:4])
    auth = node.register()
    put_back = snapshot(node, tmp_path / "dump")
    node.webhook("pause", ids[0]), node.run("backup", tmp_path / "backup")
    node.webhook("resume", ids[0])
    secret = node.webhook("roll-secret", ids[3])["secret"]
    node.webhook("remove", ids[1]), node.webhook("pause", ids[2]), add(node, newer)
    kept.script = [500]

    assert (
        f"keeps the removal of {ids[1]}"
        in node.run("restore", tmp_path / "backup", "--no-input").stdout
    )
    eventually(lambda: kept.attempts and rolled.taken and newer.taken)
    node.post(auth)
    for it in (kept, rolled, newer):
        eventually(lambda: len(it.taken) == 2)  # noqa: B023
        resync, event = it.taken
        assert (resync["type"], resync["data"]["code"]) == ("feed.resync", "cursor_expired")
        assert (event["data"], event["previous_cursor"]) == (
            *node.items()[0],
            resync["data"]["next_cursor"],
        )
    assert kept.attempts[0]["body"] == kept.attempts[1]["body"]
    assert verified(rolled.taken[0], secret)

    node.stop(), put_back(), node.start()
    eventually(lambda: len(kept.taken) == 3)
    assert all(a["sequence"] < b["sequence"] for a, b in pairwise(kept.taken))
    assert [it["state"] for it in node.webhook("list")["webhooks"]] == [
        "active",
        "paused",
        "paused",
    ]
    assert "Roll its secret" in node.run("webhook", "resume", ids[3], check=False).stderr
    assert (removed.attempts, paused.attempts, len(rolled.attempts)) == ([], [], 2)


def test_upkeep_sends_a_projects_own_feed(project, receiver):
    project.add(manual()).configure(
        "INSTALLED_APPS += ['changes.webhooks']; CHANGES_WEBHOOK_NETWORKS = ['127.0.0.1']"
    )
    project.run("makemigrations", "shop"), project.run("migrate")
    project.run("webhook", "add", "orders", (it := receiver()).url, "--scope", "customer=1")
    upkeep = [*project.command, "upkeep"]
    with subprocess.Popen(upkeep, cwd=project.folder, env=project.environment) as process:
        try:
            project.python(BEFORE_THE_FEED)
            [message] = eventually(it.messages)
        finally:
            process.terminate()
    assert (message["type"], message["data"]["record"]["id"], process.returncode) == (
        "order.created",
        "1",
        0,
    )
