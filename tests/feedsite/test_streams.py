"""Server-sent events give exactly what paging gives."""

import json
import socket

import pytest

from tests.faults.test_overload import sent, status_of
from tests.support.api import get, ok, read_all, refused
from tests.support.streams import LISTEN, Listener, browser_page
from tests.support.waiting import eventually


def test_a_browser_and_httpx_sse_get_what_paging_gives_across_a_restart(node):
    auth = node.register()
    for n in range(5):
        node.post(auth, f"line\nbreak \u2028 {n}", topic="t")
    scoped = {"topic": "t", "include": "record", "since": "now"}
    start = node.items(**scoped)[1]
    with browser_page() as page, Listener(node.http, "/changes", **scoped) as listener:
        page.goto(f"{node.url}/llms.txt")
        page.evaluate(LISTEN, "/changes?stream=sse&limit=2")
        eventually(lambda: listener.last_id)
        for end in (node.stop, node.kill, None):
            node.post(auth, topic="t"), node.post(auth)
            eventually(lambda: page.evaluate("items") == node.items()[0])
            if end:
                end()
                node.start()
        expected = node.items(**scoped | {"since": start})[0]
        eventually(lambda: listener.items == expected)
        assert (len(expected), listener.opened) == (3, 3)

        node.run("rotate_epoch", "--reason", "test", "--no-input")
        eventually(lambda: page.evaluate("items.at(-1)") == "cursor_expired")
        assert eventually(lambda: listener.resync)["replay_url"].endswith("include=record")
    expired = node.http.get("/changes?stream=sse&topic=t", headers={"Last-Event-ID": start})
    refused(expired, 410, "cursor_expired")


QUICK = "from changes.views import open_requests; open_requests.HEARTBEAT_SECONDS = 0.2"


def test_a_quiet_stream_sends_comments_keeps_its_id_fresh_and_takes_a_seat(make_node, tmp_path):
    node = make_node(FEEDSITE_WAITERS_PER_PROCESS=1)
    node.patch(QUICK).start()
    with node.http.stream("GET", "/changes?stream=sse&topic=quiet") as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(6)][-2:] == [":", ":"]
        refused(node.get("/changes", stream="sse"), 503, "unavailable")
        node.post(node.register())
        assert next(line for line in lines if line != ":") == f"id: {node.items(topic='quiet')[1]}"
    eventually(lambda: node.get("/changes", wait=1, topic="quiet").status_code == 200)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_client_that_stops_reading_is_dropped(make_node):
    node = make_node(FEEDSITE_WAITERS_PER_PROCESS=1)
    node.patch("from feedsite.ops.server import clients; clients.STALL_SECONDS = 1").start()
    # The very first connection, as after a restart.
    with sent(node, "GET /changes?stream=sse&include=record HTTP/1.1", receive_buffer=4096) as it:
        auth = node.register()
        assert (status_of(it), node.get("/changes", wait=1, topic="x").status_code) == (200, 503)
        for _ in range(5):
            node.post(auth, "x" * 15_000)
        eventually(lambda: node.get("/changes", wait=1, topic="x").status_code == 200)


def test_a_server_that_cannot_hold_it_sends_a_page_and_when_to_come_back(alice):
    alice.post(), alice.post()
    (first, second), cursor = read_all()
    response = get("/changes", stream="sse")
    retry, first_id, data, _, last_id, *_ = response.text.split("\n")
    assert (retry, json.loads(data[6:]), last_id) == ("retry: 10000", first, f"id: {cursor}")
    assert ok(get("/changes", since=first_id[4:]))["items"] == [second]
    refused(get("/changes", stream="yes"), 400, "invalid_parameter", "must be sse")
