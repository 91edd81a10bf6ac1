"""When the server cannot serve, it says so soon, holds little, and recovers unaided."""

import os
import resource
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress

import httpx
import pytest

from tests.support.api import ok, postgres_only, refused, sqlite_only
from tests.support.services import Relay, filled, megabytes, redis_server, small_disk
from tests.support.waiting import eventually, in_thread

# Far above the promised 10 s, and below the 30 s or for ever that a hang would take.
SOON = 25


def soon(node, path, **options):
    return in_thread(node.http.request, options.pop("method", "GET"), path, timeout=SOON, **options)


def is_healthy(node):
    with suppress(httpx.TransportError):
        return node.get("/healthz").status_code == 200


def sent(node, head, body=b"", receive_buffer=0):
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.settimeout(SOON)
    client.connect(("127.0.0.1", node.port))
    client.sendall(f"{head}\r\nHost: x\r\n\r\n".encode() + body)
    return client


def status_of(client):
    return int(client.recv(12)[9:])


@postgres_only
def test_a_locked_table_holds_up_only_those_who_need_it(node):
    note = node.post(node.register())
    with node.connect() as holder:
        holder.execute("LOCK notes_note")
        stuck = [soon(node, f"/notes/{note['id']}") for _ in range(8)]
        refused(soon(node, "/healthz").result(), 503, "unavailable")
        ok(soon(node, "/changes").result())
        for answer in stuck:
            refused(answer.result(), 503, "unavailable")
    assert eventually(lambda: is_healthy(node))


@sqlite_only
def test_a_locked_file_stops_only_writes(node):
    auth = node.register()
    with node.connect() as holder:
        holder.execute("BEGIN IMMEDIATE")
        post = {"method": "POST", "json": {"body": "x"}, "headers": auth}
        stuck = [soon(node, "/notes", **post) for _ in range(12)]
        assert soon(node, "/healthz", method="HEAD").result().status_code == 503
        for path in ("/changes", "/admin/login/"):
            assert soon(node, path).result().status_code == 200
        for answer in stuck:
            refused(answer.result(), 503, "unavailable")
    assert eventually(lambda: is_healthy(node))


def test_a_frozen_database_gives_503_and_abandoned_writes_are_not_stored(make_node, server):
    node = make_node(server.url).start()
    auth = node.register()
    head = f"POST /notes HTTP/1.1\r\nAuthorization: {auth['Authorization']}\r\n"
    head += "Content-Type: text/plain\r\nContent-Length: 60000"
    waiters = [soon(node, f"/changes?topic={n}&wait=50") for n in range(6)]
    eventually(lambda: node.log.read_text().count(" waiting ") == 6)
    with server.frozen():
        answers = [soon(node, path) for path in ("/healthz", "/changes", "/notes")]
        for answer in answers + waiters:
            refused(answer.result(), 503, "unavailable")
        clients = [sent(node, head, b"x" * 60000) for _ in range(600)]
        # Together they are over the room for bodies, so some are refused at once.
        assert status_of(clients[-1]) == 503
        for client in clients:
            client.close()
        # Nothing shows when the server has seen them go.
        time.sleep(2)
    eventually(lambda: is_healthy(node))
    node.post(auth)
    # Only those that already had a thread can have been stored.
    assert len(node.items()[0]) <= 9


def test_connections_that_go_silent_are_given_up(make_node, server):
    with Relay(server.port) as relay:
        node = make_node(server.url.replace(str(server.port), str(relay.port))).start()
        node.post(auth := node.register())
        node.items()
        relay.muted |= relay.open
        refused(soon(node, "/changes").result(), 503, "unavailable")
        eventually(lambda: is_healthy(node) and node.get("/changes").is_success, 60)
        assert eventually(
            lambda: node.http.post("/notes", json={"body": "x"}, headers=auth).is_success
        )


def test_a_full_disk_stops_no_read_and_loses_nothing(make_node):
    with small_disk(20) as disk:
        if not disk:
            pytest.skip("only root can mount a file system")
        limited = {"FEEDSITE_RATE_LIMITS": "on", "FEEDSITE_METRICS_TOKEN": "token"}
        node = make_node(FEEDSITE_DATA_DIR=disk / "data", **limited).start()
        stored = [node.post(auth := node.register())["id"]]
        on_that_disk = not node.variables["DATABASE_URL"]
        with filled(disk):
            for _ in range(10):
                answer = node.http.post("/notes", json={"body": "x" * 60000}, headers=auth)
                assert answer.status_code == 201 or (on_that_disk and answer.status_code == 503)
                stored += [answer.json()["id"]] if answer.is_success else []
                for path in ("/changes", "/v1/changes", f"/notes/{stored[0]}"):
                    ok(node.get(path))
            assert is_healthy(node) != on_that_disk
        eventually(lambda: is_healthy(node))
        assert [item["id"] for item in node.items()[0]] == stored
        node.kill()


def test_a_damaged_file_of_counts_is_replaced_and_limits_still_hold(make_node):
    node = make_node(FEEDSITE_RATE_LIMITS="on", FEEDSITE_LIMIT_READS="3/d")
    (node.data / "limits.sqlite3").write_bytes(b"damage" * 2000)
    node.start()
    assert [node.get("/changes").status_code for _ in range(4)] == [200, 200, 200, 429]
    assert not (node.data / "limits.sqlite3").exists()


def test_a_slow_redis_is_left_alone(make_node, tmp_path):
    with redis_server(tmp_path) as port, Relay(port) as relay:
        redis_url = f"redis://127.0.0.1:{relay.port}"
        node = make_node(FEEDSITE_RATE_LIMITS="on", REDIS_URL=redis_url).start()
        ok(node.get("/changes"))
        relay.delay = 0.1
        for _ in range(6):
            ok(node.get("/changes"))
        assert "counted without Redis" in node.log.read_text()


def test_waiters_past_the_limit_on_open_files_are_refused_and_others_served(make_node):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (320, 320))

    node = make_node().start(preexec_fn=few_files)
    with ExitStack() as stack:
        head = "GET /changes?topic=quiet&wait=50 HTTP/1.1"
        clients = [stack.enter_context(sent(node, head)) for _ in range(400)]
        assert status_of(clients[-1]) == 503
        ok(soon(node, "/healthz").result())
        node.post(node.register())
    assert "room for 80 waiters" in node.log.read_text()


def test_clients_that_stop_reading_hold_only_so_much_and_only_so_long(node):
    headers = node.register() | {"Content-Type": "text/plain"}
    for _ in range(15):
        node.http.post("/notes", content=b"\x01" * 65000, headers=headers).raise_for_status()
    with ExitStack() as stack:
        statuses = []
        for _ in range(12):
            client = stack.enter_context(sent(node, "GET /notes HTTP/1.1", receive_buffer=4096))
            statuses.append(status_of(client))
        assert (statuses[0], statuses[-1]) == (200, 503)
        ok(node.get("/changes"))
        answer = eventually(lambda: (r := node.get("/notes")).is_success and r, 90)
        assert len(answer.json()["items"]) == 15


def test_stalled_uploads_keep_no_note_out(node):
    size = 4 * 1024 * 1024
    head = f"POST /admin/login/ HTTP/1.1\r\nContent-Length: {size}"
    with ExitStack() as stack:
        for _ in range(10):
            with suppress(ConnectionError):
                stack.enter_context(sent(node, head, b"x" * (size - 1)))
        assert node.register()
        assert is_healthy(node)


def test_health_fails_while_there_is_no_room_for_a_note(node):
    head = "POST /notes HTTP/1.1\r\nContent-Length: 65536"
    with ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(sent(node, head, b"x" * 65535))
        eventually(lambda: not is_healthy(node))
    assert eventually(lambda: is_healthy(node))


def test_a_worker_that_is_killed_again_and_again_is_replaced(node):
    killed = set()
    for _ in range(3):
        [worker] = eventually(lambda: set(node.workers()) - killed)
        os.kill(worker, signal.SIGKILL)
        killed.add(worker)
    assert eventually(lambda: is_healthy(node))


def test_large_pages_and_refused_bodies_do_not_pile_up_in_a_worker(make_node):
    # As in a worker that holds a crowd, where the collector hardly runs by itself.
    node = make_node().patch("import gc; gc.disable()").start()
    auth, form = node.register(), {"password": "x" * 1_800_000}
    cookie = {"Cookie": f"csrftoken={'a' * 32}"}
    for _ in range(30):
        node.post(auth, "x" * 60_000)
    before = megabytes(*node.workers())
    for _ in range(50):
        assert len(node.get("/changes", include="record").content) > 1_800_000
        with node.http.stream("GET", "/changes?include=record&stream=sse") as stream:
            assert next(stream.iter_bytes())
        forged = node.http.post("/admin/login/", data=form, headers=cookie)
        assert forged.status_code == 403
    assert megabytes(*node.workers()) - before < 100


def test_bodies_that_are_never_read_and_static_files_set_off_no_collection(make_node):
    tell = "gc.collect = lambda: print('Collected.', flush=True)"
    node = make_node().patch(tell).start()
    before = node.log.read_text().count("Collected.")
    with closing(sent(node, "POST /notes HTTP/1.1\r\nContent-Length: 99000000")) as client:
        assert status_of(client) == 413
    for _ in range(15):
        bundle = node.get("/static/drf_spectacular_sidecar/swagger-ui-dist/swagger-ui-bundle.js")
        assert len(bundle.content) > 1_200_000
    assert node.log.read_text().count("Collected.") == before == 1
