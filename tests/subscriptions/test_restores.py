"""`backup` and `restore` of a real node that has functions."""

import json

DECLARE = """
from functools import partial
from notes.feeds import feed
def say(name, events):
    os.write(1, f"{name} {events[0]['event_type']}\\n".encode())
for name in %r:
    feed.subscribe(name)(partial(say, name))
"""
SINCE = """
from django.core.management import call_command
call_command("migrate")
call_command("subscription", "pause", "paused"), call_command("subscription", "resume", "resumed")
"""
BEFORE = """
from django.core.management import call_command
call_command("migrate"), call_command("subscription", "pause", "resumed")
call_command("backup", %r)
"""


def test_restore_keeps_what_was_paused_resumed_or_declared_since_and_each_resyncs(
    make_node, tmp_path
):
    node, backup = make_node(), str(tmp_path / "backup")
    node.patch(DECLARE % ["kept", "paused", "resumed"]).python(BEFORE % backup)
    node.patch(DECLARE % ["kept", "paused", "resumed", "new"]).python(SINCE)
    said = node.run("restore", backup, "--no-input").stdout
    assert all(it in said for it in ("pause of paused", "resumption of resumed", "addition of new"))
    *calls, listed = node.run("subscription", "run", "--once").stdout.splitlines()
    assert sorted(calls) == [f"{name} feed.resync" for name in ("kept", "new", "resumed")]
    states = {it["name"]: it["state"] for it in json.loads(listed)["subscriptions"]}
    assert states == {"kept": "active", "new": "active", "paused": "paused", "resumed": "active"}
