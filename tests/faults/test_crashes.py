import signal
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.waiting import eventually

DIE_BEFORE_NUMBERING = """
import os, signal
from notes import accounts, actions
actions.publish(accounts.register()[0], body="last words")
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_an_event_arrives_when_its_writer_is_killed_between_commit_and_numbering(node):
    _, cursor = node.items()
    assert node.python(DIE_BEFORE_NUMBERING, check=False).returncode == -signal.SIGKILL
    # Asked of the database, since a reader would do the numbering itself.
    eventually(lambda: node.sql("SELECT 1 FROM changes_event"))
    [item], _ = node.items(since=cursor)
    assert node.get(item["url"]).json()["body"] == "last words"


def test_no_acknowledged_write_is_lost_when_the_server_is_killed(make_node):
    node = make_node().start("--workers", 2)
    auth, acknowledged = node.register(), []

    def write():
        try:
            for _ in range(1000):
                acknowledged.append(node.post(auth)["id"])
        except httpx.TransportError:
            return

    with ThreadPoolExecutor(16) as pool:
        writers = [pool.submit(write) for _ in range(16)]
        eventually(lambda: len(acknowledged) > 100)
        before, cursor = node.items(limit=20)
        node.kill()
    assert [writer.result() for writer in writers] == [None] * 16

    after, _ = node.start().items(since=cursor)
    seen = [item["id"] for item in before + after]
    assert set(acknowledged) <= set(seen)
    assert sorted(seen) == sorted(uid for (uid,) in node.sql("SELECT uid FROM notes_note"))
