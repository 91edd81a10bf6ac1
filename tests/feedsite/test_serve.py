import socket

import pytest

from tests.support.api import ok, refused
from tests.support.waiting import eventually, listening


def send_raw(node, request, hang_up=False):
    with socket.create_connection(("127.0.0.1", node.port), timeout=20) as client:
        client.sendall(request)
        if hang_up:
            client.shutdown(socket.SHUT_WR)
        return client.recv(65536)


def test_the_printed_urls_and_admin_styles_are_served(shared_node):
    eventually(lambda: "Feedsite is at" in shared_node.log.read_text())
    urls = [line.strip() for line in shared_node.log.read_text().splitlines() if line[:2] == "  "]
    assert len(urls) >= 4
    for url in [*urls, "/static/admin/css/base.css"]:
        assert shared_node.http.get(url, follow_redirects=True).status_code == 200


def test_a_second_start_adds_no_operator_demo_or_epoch(make_node):
    node = make_node(empty=True).start("--demo")
    before = node.items()
    node.stop()
    assert node.start("--demo").items() == before
    assert node.log.read_text().count("shown once") == 1


def test_a_chunked_post_is_read_whole(shared_node):
    headers = shared_node.register() | {"Content-Type": "text/plain"}
    response = shared_node.http.post("/notes", content=iter([b"one ", b"two"]), headers=headers)
    assert ok(response, 201)["body"] == "one two"


def test_an_oversized_body_is_413_whether_or_not_it_says_so(shared_node):
    refused(shared_node.http.post("/register", content=iter([b"x" * 40_000] * 2)), 413, "too_large")
    head = b"POST /register HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n"
    assert send_raw(shared_node, head).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "framing",
    [b"Content-Length: 99\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"],
)
def test_half_a_note_is_not_stored(shared_node, framing):
    auth = shared_node.register()
    head = f"POST /notes HTTP/1.1\r\nHost: x\r\nAuthorization: {auth['Authorization']}\r\n"
    send_raw(shared_node, f"{head}Content-Type: text/plain\r\n".encode() + framing, hang_up=True)
    actor_id = shared_node.post(auth, "whole")["actor_id"]
    notes = ok(shared_node.get("/notes", actor_id=actor_id))["items"]
    assert [note["body"] for note in notes] == ["whole"]


@pytest.mark.parametrize(
    "head",
    [
        b"GET /changes?topic=\xff HTTP/1.1",
        b"GET /notes/%ff%00 HTTP/1.1",
        b"POST /register HTTP/1.1\r\nContent-Type: a/b; c*=nope'x'%ff\r\nContent-Length: 2",
    ],
)
def test_bytes_that_django_cannot_decode_are_4xx(shared_node, head):
    assert send_raw(shared_node, head + b"\r\nHost: x\r\n\r\n{}").startswith(b"HTTP/1.1 4")


def test_a_port_in_use_is_not_shared(shared_node):
    done = shared_node.run("serve", "--port", shared_node.port, check=False)
    assert done.returncode == 1
    assert f"port {shared_node.port}" in done.stderr


def test_a_public_address_needs_a_url(make_node):
    node = make_node(database_url=None)
    done = node.run("serve", "--host", "0.0.0.0", "--port", node.port, check=False)
    assert done.returncode == 1
    assert "FEEDSITE_URL" in done.stderr


def test_sigterm_ends_it_while_a_client_stalls(node):
    with socket.create_connection(("127.0.0.1", node.port)) as stalled:
        stalled.sendall(b"POST /notes HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
        ok(node.get("/changes"))
        node.process.terminate()
        # Well short of the 30 s after which the stalled request would end by itself.
        assert node.process.wait(15) == 0


def test_workers_do_not_outlive_a_killed_server(node):
    node.process.kill()
    assert eventually(lambda: not listening(node.port))
