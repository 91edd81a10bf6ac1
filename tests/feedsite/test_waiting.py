"""Long polling, against a real server. A held answer is awaited for less than its `wait`."""

import socket
from pathlib import Path

import pytest

from tests.support.api import ok, refused
from tests.support.waiting import eventually, in_thread

SOON = 25


def waiting(node):
    return node.log.read_text().count(" waiting ")


def hold(node, path="/changes", **params):
    before = waiting(node)
    answer = in_thread(node.get, path, **{"wait": 50, **params})
    eventually(lambda: waiting(node) > before)
    return answer


def hold_raw(node, topic):
    client = socket.create_connection(("127.0.0.1", node.port))
    client.sendall(f"GET /changes?topic={topic}&wait=50 HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    return client


def test_news_wakes_the_readers_of_its_scope_only(shared_node):
    auth = shared_node.register()
    other, mine = (hold(shared_node, topic=topic, since="now") for topic in ("other", "mine"))
    reads = waiting(shared_node)
    note = shared_node.post(auth, topic="mine")
    page = ok(mine.result(SOON))
    assert [item["id"] for item in page["items"]] == [note["id"]]
    assert (page["poll_after_seconds"], page["next_url"][-8:]) == (0, "&wait=50")
    assert not other.done()
    shared_node.post(auth, topic="other")
    assert len(ok(other.result(SOON))["items"]) == 1
    assert waiting(shared_node) == reads


def test_a_wait_that_runs_out_gives_an_empty_page_at_the_head(shared_node):
    answer = hold(shared_node, topic="never", wait=1)
    page = ok(answer.result())
    assert (page["items"], page["poll_after_seconds"]) == ([], 0)
    assert page["next_cursor"] == shared_node.items(topic="never")[1]


def test_the_directory_wakes_for_public_events_only_and_is_not_cached(shared_node):
    page = ok(shared_node.get("/v1/changes"))
    answer = hold(shared_node, "/v1/changes", cursor=page["next_cursor"])
    reads = waiting(shared_node)
    claim = shared_node.directory(
        "claim", page["events"][0]["data"]["organization_id"], "a.example"
    )
    shared_node.directory("verify", claim["id"], "--by-operator", "test")
    response = answer.result(SOON)
    assert [event["event_type"] for event in ok(response)["events"]] == ["claim.verified"]
    assert response.headers["Cache-Control"] == "no-store"
    assert waiting(shared_node) == reads


def test_a_rotation_wakes_waiters_with_410(shared_node):
    answer = hold(shared_node, since="now")
    shared_node.run("rotate_epoch", "--reason", "drill", "--no-input")
    assert "wait=50" in refused(answer.result(SOON), 410, "cursor_expired")["next_url"]


def test_shutdown_answers_waiters_with_an_empty_page(node):
    answer = hold(node)
    node.stop()
    assert ok(answer.result(SOON))["items"] == []


def test_a_long_polling_reader_gets_exactly_what_a_replay_gives(make_node):
    node = make_node().start("--workers", 3)
    auth = node.register()

    def read(url, count):
        items = []
        while len(items) < count:
            page = ok(node.get(url))
            assert page["items"] or page["has_more"], "a wake-up was missed"
            items, url = items + page["items"], page["next_url"]
        return items

    whole = in_thread(read, "/changes?wait=20&limit=7", 160)
    scoped = in_thread(read, "/changes?wait=20&topic=1", 80)
    for _ in range(8):
        in_thread(lambda: [node.post(auth, topic=str(n % 2)) for n in range(20)])
    assert whole.result() == node.items()[0]
    assert scoped.result() == node.items(topic="1")[0]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_waiters_hold_no_thread_and_are_capped_per_process(make_node):
    node = make_node(FEEDSITE_WAITERS_PER_PROCESS=100).start()
    clients = [hold_raw(node, n) for n in range(100)]
    eventually(lambda: waiting(node) == 100)
    response = eventually(lambda: (r := node.get("/changes", wait=1)).status_code != 200 and r)
    refused(response, 503, "unavailable", "more waiting")
    assert response.headers["Retry-After"]
    [worker] = node.workers()
    # Database connections belong to threads, so this bounds those too.
    assert len(list(Path(f"/proc/{worker}/task").iterdir())) < 25
    node.post(node.register())
    for client in clients:
        client.close()


def test_a_wait_counts_once_and_hanging_up_frees_the_addresss_seat(make_node):
    limits = {"FEEDSITE_WAITERS_PER_ADDRESS": 1, "FEEDSITE_LIMIT_DIRECTORY": "1/d"}
    node = make_node(FEEDSITE_RATE_LIMITS="on", **limits).start()
    ok(node.get("/v1/changes", wait=1))
    before = waiting(node)
    with hold_raw(node, "a"):
        eventually(lambda: waiting(node) > before)
        refused(node.get("/changes", wait=1), 429, "rate_limited", "waiting already")
    eventually(lambda: node.get("/changes", wait=1).status_code == 200, SOON)
