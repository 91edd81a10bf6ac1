"""Readers of one page share one read, and none gets less than a read of its own would give."""

import re
import time
from collections import Counter
from contextlib import ExitStack
from itertools import islice

import pytest

from feedsite.ops.server import routes
from notes.feeds import feed
from tests.feedsite.test_waiting import SOON, hold, waiting
from tests.support.api import ok
from tests.support.waiting import eventually, in_thread

# Each read of a feed is logged once it has its page. While the file exists, it then stands still.
GATE = """
import logging, os, time
from changes.views import FeedView
as_page, as_stream = FeedView.as_page, FeedView.as_stream
def gated(answer):
    def method(*arguments):
        is_shut = os.path.exists(%r)
        logging.warning("A page was read.")
        while is_shut and os.path.exists(%r):
            time.sleep(0.01)
        return answer(*arguments)
    return method
FeedView.as_page, FeedView.as_stream = gated(as_page), gated(as_stream)
"""


@pytest.fixture
def node(make_node, tmp_path):
    node = make_node()
    node.gate = tmp_path / "gate"
    return node.patch(GATE % ((str(node.gate),) * 2)).start()


def reads(node):
    return node.log.read_text().count("A page was read.")


def test_a_read_that_is_under_way_hides_no_write_withdrawal_or_epoch_from_a_later_reader(node):
    auth = node.register()
    old = node.post(auth, "secret")
    first = ok(node.get("/changes", limit=1))["next_cursor"]

    def overtake(change, **params):
        node.gate.touch()
        before = reads(node)
        stale = in_thread(node.get, "/changes", **params)
        eventually(lambda: reads(node) > before)
        change()
        fresh = in_thread(node.get, "/changes", **params)
        eventually(lambda: fresh.done() or reads(node) > before + 1, 3)
        node.gate.unlink()
        return stale.result(), fresh.result()

    stale, fresh = overtake(lambda: node.post(auth), since=first)
    assert [len(ok(page)["items"]) for page in (stale, fresh)] == [0, 1]
    withdraw = f"/notes/{old['id']}/withdraw"
    stale, fresh = overtake(lambda: node.http.post(withdraw, headers=auth), include="record")
    assert ["secret" in page.text for page in (stale, fresh)] == [True, False]
    rotate = ("rotate_epoch", "--reason", "drill", "--no-input")
    stale, fresh = overtake(lambda: node.run(*rotate), since=first)
    assert (stale.status_code, fresh.status_code) == (200, 410)
    assert fresh.json()["request_id"] == fresh.headers["X-Request-ID"]


def test_waiters_of_a_scope_share_a_read_whenever_they_came_and_keep_their_own_ids(node):
    auth, answers = node.register(), []
    node.post(auth, topic="mine")
    cursor = node.items(topic="mine")[1]
    for _ in range(8):
        # Each finds the head somewhere else.
        node.post(auth, topic="other")
        answers.append(hold(node, topic="mine", since=cursor))
    before, note = reads(node), node.post(auth, topic="mine")
    answers = [answer.result(SOON) for answer in answers]
    assert {ok(answer)["items"][0]["id"] for answer in answers} == {note["id"]}
    assert reads(node) - before <= 2
    ids = {answer.headers["X-Request-ID"] for answer in answers}
    assert len(ids) == 8
    line = r"^[\d-]+ [\d:,]+ INFO {} 127.0.0.1 GET '/changes' 200 [\d.]+ms$"
    for id in ids:
        eventually(lambda: re.search(line.format(id), node.log.read_text(), re.MULTILINE))  # noqa: B023


def test_each_reader_of_a_shared_page_has_a_limit_of_its_own(make_node):
    limits = {"FEEDSITE_LIMIT_READS": "3/d", "FEEDSITE_TRUSTED_PROXIES": "127.0.0.1"}
    node = make_node(FEEDSITE_RATE_LIMITS="on", **limits).start()

    def ask(address):
        return address, node.http.get("/changes", headers={"X-Forwarded-For": address}).status_code

    asked = [in_thread(ask, f"192.0.2.{1 + (n % 5 == 0)}") for n in range(15)]
    answers = Counter(answer.result() for answer in asked)
    assert answers == {("192.0.2.1", 200): 3, ("192.0.2.1", 429): 9, ("192.0.2.2", 200): 3}


def test_a_feed_that_tells_readers_apart_shares_nothing(make_node):
    node = (
        make_node()
        .patch("""
from rest_framework.permissions import BasePermission
from notes.feeds import feed
class Friends(BasePermission):
    def has_permission(self, request, view):
        return "HTTP_X_FRIEND" in request.META
feed.permission_classes = [Friends]
""")
        .start()
    )
    asked = [
        in_thread(node.http.get, "/changes", headers={"X-Friend": "y"} if n % 2 else {})
        for n in range(20)
    ]
    assert [answer.result().status_code for answer in asked] == [403, 200] * 10


GZIP = """
from django.conf import settings
settings.MIDDLEWARE += ["django.middleware.gzip.GZipMiddleware"]
"""
# Lets in whoever has a pass that is not in the file, and names that reader in the answer.
PASSES = """
import pathlib
from django.http import HttpResponseForbidden
def passes(get_response):
    def middleware(request):
        name = request.headers.get("X-Pass", "")
        if name in pathlib.Path(%r).read_text():
            return HttpResponseForbidden()
        response = get_response(request)
        response["X-Reader"] = f"{name} at {request.META['REMOTE_ADDR']}"
        return response
    return middleware
settings.MIDDLEWARE += ["__main__.passes"]
"""


def test_added_middleware_sees_each_reader_and_each_page_that_it_waits_for(make_node, tmp_path):
    (revoked := tmp_path / "revoked").write_text("")
    node = make_node(FEEDSITE_TRUSTED_PROXIES="127.0.0.1")
    node.patch(GZIP + PASSES % str(revoked)).start()
    assert "share no reads, because of django.middleware.gzip" in node.log.read_text()

    def ask(name, path="/changes", **params):
        headers = {"X-Pass": name, "X-Forwarded-For": f"192.0.2.{len(name)}"}
        return in_thread(node.http.get, path, params=params, headers=headers)

    for path in ("/changes", "/v1/changes"):
        answers = [it.result() for it in [ask(name, path) for name in ("", "al", "bob") * 5]]
        assert [(it.status_code, it.headers.get("X-Reader")) for it in answers] == [
            (403, None),
            (200, "al at 192.0.2.2"),
            (200, "bob at 192.0.2.3"),
        ] * 5

    kept, dropped = (ask(name, wait=50) for name in ("al", "bob"))
    eventually(lambda: waiting(node) == 2)
    node.http.headers["X-Pass"] = "cy"
    with node.http.stream("GET", "/changes?stream=sse") as stream:
        revoked.write_text("bob")
        note = node.post(auth := node.register())
        assert ok(kept.result(SOON))["items"][0]["id"] == note["id"]
        assert dropped.result(SOON).status_code == 403
        lines = stream.iter_lines()
        assert any(note["id"] in line for line in islice(lines, 8))
        revoked.write_text("cy")
        node.post(auth | {"X-Pass": "al"})
        assert list(islice(lines, 2)) == [""]
    id = dropped.result().headers["X-Request-ID"]
    eventually(lambda: f"{id} 192.0.2.3 GET '/changes' 403" in node.log.read_text())


@pytest.mark.parametrize("kind", ["authentication_classes", "throttle_classes"])
def test_a_feed_with_a_drf_class_of_its_own_shares_nothing(monkeypatch, kind):
    monkeypatch.setattr(feed.view, kind, [*getattr(feed.view, kind), object])
    shared = {path for path, route in routes.feed_routes() if route.shared_handler}
    assert shared == {"/v1/changes"}


def test_a_reader_who_shares_nothing_is_counted_once(make_node):
    node = make_node(FEEDSITE_RATE_LIMITS="on", FEEDSITE_LIMIT_READS="2/d").patch(GZIP).start()
    answers = [node.get("/changes", wait=1), node.get("/changes"), node.get("/changes")]
    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert answers[2].json()["request_id"] == answers[2].headers["X-Request-ID"]


@pytest.mark.parametrize("path", ["/changes", "/v1/changes", "/changes?limit=0"])
def test_a_shared_read_has_the_headers_that_all_the_middleware_gives(shared_node, path):
    shared, alone = (dict(shared_node.http.request(way, path).headers) for way in ("GET", "HEAD"))
    own = dict.fromkeys(("date", "x-request-id"))
    assert shared | own == alone | own


def test_quiet_streams_of_a_scope_share_their_heartbeat_whenever_they_came(make_node, tmp_path):
    heartbeat = "from changes.views import open_requests; open_requests.HEARTBEAT_SECONDS = 1"
    node = make_node().patch(GATE % ((str(tmp_path / "gate"),) * 2) + heartbeat).start()
    with ExitStack() as stack:
        streams = []
        for _ in range(8):
            stream = stack.enter_context(node.http.stream("GET", "/changes?stream=sse&topic=t"))
            streams.append(stream.iter_lines())
            time.sleep(0.11)
        before = reads(node)
        for lines in streams:
            assert list(islice(lines, 6))[-2:] == [":", ":"]
        assert reads(node) - before < len(streams)
