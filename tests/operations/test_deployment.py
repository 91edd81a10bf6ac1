"""Two nodes on one PostgreSQL and Redis, behind the nginx configuration in the docs."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from cryptography.hazmat.primitives import serialization as s
from cryptography.hazmat.primitives.asymmetric import ec

from feedsite.client.assertions import verify
from tests.admin import browsing
from tests.directory.making import certificate
from tests.support.api import ok, postgres_only
from tests.support.docs import code_blocks
from tests.support.node import Node
from tests.support.postgres import cluster
from tests.support.programs import program
from tests.support.services import running
from tests.support.streams import LISTEN, Listener, browser_page
from tests.support.waiting import eventually, free_port, in_thread

pytestmark = postgres_only


def write_certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    (folder / "feedsite.key").write_bytes(pem)
    (folder / "feedsite.crt").write_bytes(certificate(key).public_bytes(s.Encoding.PEM))


def nginx_command(folder, port, nodes):
    write_certificate(folder)
    [site] = code_blocks("site/deploying.md", "nginx")
    site = re.sub("/var/lib/nginx|/etc/ssl", str(folder), site)
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}")
    upstreams = "".join(f"server 127.0.0.1:{node.port};" for node in nodes)
    site = site.replace("server 127.0.0.1:8000;", upstreams)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    # As root, its workers would otherwise become a user who cannot enter the folder.
    main = f"{'user root;' if os.geteuid() == 0 else ''} daemon off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {scratch} {site} }}")
    return [program("nginx"), "-e", folder / "errors", "-c", folder / "nginx.conf"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port, redis_port = tmp_path_factory.mktemp("site"), free_port(), free_port()
    url = f"https://127.0.0.1:{port}/feeds"
    with ExitStack() as stack:
        database = stack.enter_context(cluster())
        command = [
            program("redis-server"),
            "--bind",
            "127.0.0.1",
            "--port",
            redis_port,
            "--save",
            "",
        ]
        redis = stack.enter_context(running(command, redis_port, cwd=folder))
        variables = {
            "FEEDSITE_URL": url,
            "SECRET_KEY": "shared",
            "REDIS_URL": f"redis://127.0.0.1:{redis_port}",
            "FEEDSITE_TRUSTED_PROXIES": "127.0.0.1",
            "FEEDSITE_RATE_LIMITS": "on",
            "FEEDSITE_LIMIT_RESOLVES": "4/d",
            "FEEDSITE_WAITERS_PER_ADDRESS": "1",
        }
        nodes = [Node(folder / name, database.url, **variables) for name in "ab"]
        for node in nodes:
            stack.callback(node.kill)
        # Together, on an empty database.
        list(ThreadPoolExecutor().map(lambda node: node.start("--demo"), nodes))
        stack.enter_context(running(nginx_command(folder, port, nodes), port))

        def client(address="127.0.0.1"):
            transport = httpx.HTTPTransport(verify=False, local_address=address)
            return stack.enter_context(httpx.Client(base_url=url, transport=transport, timeout=60))

        yield SimpleNamespace(url=url, nodes=nodes, client=client, redis=redis, database=database)


def test_both_nodes_serve_one_feed_and_next_url_keeps_the_prefix_and_scope(site):
    client, (a, b) = site.client(), site.nodes
    note = a.post(b.register(), topic="a b")
    assert note["origin"].startswith(f"{site.url}/notes/")
    url = ok(client.get("changes", params={"topic": "a b"}))["next_url"]
    assert url.startswith(f"{site.url}/changes?topic=a+b&since=")
    for node in (a, b, a, b):
        posted = node.post(node.register(), topic="a b")
        page = ok(client.get(url))
        assert [item["url"] for item in page["items"]] == [posted["url"]]
        url = page["next_url"]
    assert a.items() == b.items()


def test_a_write_on_one_node_wakes_a_reader_on_the_other(site):
    a, b = site.nodes
    reader = in_thread(a.get, "/changes", topic="across", wait=50)
    eventually(lambda: " waiting " in a.log.read_text())
    note = b.post(b.register(), topic="across")
    assert [item["id"] for item in ok(reader.result(timeout=25))["items"]] == [note["id"]]


def test_one_nodes_assertion_verifies_with_the_others_keys(site):
    a, b = site.nodes
    answer = ok(a.get("/v1/resolve", trust_domain="prod.example.com"))
    keys = ok(b.get("/.well-known/jwks.json"))
    assert verify(answer, keys, issuer=site.url, trust_domain="prod.example.com").bundle


def test_the_admin_works_under_the_prefix(site):
    client = site.client()
    login = client.get("admin/", follow_redirects=True)
    assert str(login.url).startswith(f"{site.url}/admin/login/")
    [first] = [node for node in site.nodes if "shown once" in node.log.read_text()]
    form = {"username": "admin", "password": first.password}
    form["csrfmiddlewaretoken"] = client.cookies["csrftoken"]
    origin = {"Origin": site.url.removesuffix("/feeds")}
    status = client.post(login.url, data=form, headers=origin, follow_redirects=True)
    assert "Feed: notes" in status.text
    for page in (status, client.get(""), client.get("docs")):
        for path in re.findall(r'(?:href|src)="(/[^"?]*)"', page.text):
            assert client.get(page.url.join(path)).status_code == 200, path


def test_an_operator_and_a_reader_work_in_a_browser_under_the_prefix(site):
    [node] = [node for node in site.nodes if "shown once" in node.log.read_text()]
    with browser_page(ignore_https_errors=True) as page:
        browsing.log_in(page, "admin", node.password, site.url)
        browsing.moderate(page, node), browsing.look_up(page, node)
        page.goto(f"{site.url}/admin/nowhere/")
        browsing.click(page, "Feedsite")
        node.post(node.register(), "Through nginx")
        browsing.click(page, "Through nginx", "Feedsite", "Admin")
        browsing.repeat_a_rotation(page, node)


def test_nginx_caches_directory_pages_and_never_notes(site):
    client = site.client()
    for path, answers in [("v1/changes", 1), ("changes", 2), (".well-known/jwks.json", 2)]:
        assert len({client.get(path).headers["X-Request-ID"] for _ in range(2)}) == answers


def test_a_long_poll_that_is_abandoned_gives_up_its_seat(site):
    client = site.client("127.0.0.5")
    cursor = ok(client.get("v1/changes"))["next_cursor"]
    # One for each host, and one more.
    for _ in range(3):
        with pytest.raises(httpx.ReadTimeout):
            client.get("v1/changes", params={"cursor": cursor, "wait": 50}, timeout=1)


def test_streams_outlast_a_restart_of_every_host(site):
    a, b = site.nodes
    auth = a.register()
    query = "stream=sse&topic=streamed"
    with (
        browser_page(ignore_https_errors=True) as page,
        Listener(site.client("127.0.0.6"), "changes", topic="streamed") as listener,
    ):
        page.goto(f"{site.url}/llms.txt")
        page.evaluate(LISTEN, f"changes?{query}")
        page.evaluate("window.errors = 0; source.onerror = () => errors++; null")
        for is_last in (False, True):
            b.post(auth, topic="streamed")
            expected = a.items(topic="streamed")[0]
            eventually(lambda: page.evaluate("items") == listener.items == expected)  # noqa: B023
            if not is_last:
                a.stop(), b.stop()
                # Once for the stream's end, and once for nginx with nothing behind it.
                eventually(lambda: page.evaluate("errors") > 2)
                list(ThreadPoolExecutor().map(Node.start, site.nodes))
    # nginx shuns a host for a while after it has failed.
    client = site.client()
    eventually(lambda: client.get("back") and all("/back" in n.log.read_text() for n in site.nodes))


# Debian's own configuration, on empty folders that only this process sees.
AS_PRINTED = """
for folder in /etc/nginx/conf.d /etc/ssl /run /var/log/nginx /var/lib/nginx; do
    mount -t tmpfs tmpfs $folder
done
cp feedsite.conf /etc/nginx/conf.d/ && cp feedsite.crt feedsite.key /etc/ssl/
$0 && until [ -s /run/nginx.pid ]; do sleep 0.1; done && $0 -s stop
"""


def test_the_nginx_block_starts_on_debian_as_printed(tmp_path):
    apart = ["unshare", "--mount", "--net"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("only root can have folders and ports of its own")
    write_certificate(tmp_path)
    [site] = code_blocks("site/deploying.md", "nginx")
    (tmp_path / "feedsite.conf").write_text(site)
    command = [*apart, "sh", "-ec", AS_PRINTED, program("nginx")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_limits_are_shared_by_hosts_and_reads_outlive_redis(site):
    def statuses(client, count):
        path = "v1/resolve?trust_domain=prod.example.com"
        forged = ({"X-Forwarded-For": f"192.0.2.{n}"} for n in range(count))
        return [client.get(path, headers=headers).status_code for headers in forged]

    assert statuses(site.client("127.0.0.2"), 6) == [200] * 4 + [429] * 2
    assert statuses(site.client("127.0.0.3"), 1) == [200]
    site.redis.terminate()
    site.redis.wait()
    assert statuses(site.client("127.0.0.4"), 10) == [200] * 8 + [429] * 2


def test_a_postgresql_restart_gives_503_and_then_nothing_is_lost(site):
    client, node = site.client(), site.nodes[0]
    auth, (_, cursor) = node.register(), node.items()
    before = node.post(auth)
    site.database.stop("immediate")
    for path in ("changes", "healthz", "notes", "admin/login/"):
        response = client.get(path, headers={"Cookie": f"sessionid={'a' * 32}"})
        assert (response.status_code, "database is unavailable" in response.text) == (503, True)
        assert response.headers["Retry-After"]
    site.database.start()
    after = [node.post(auth) for node in site.nodes]
    for _ in range(10):
        items = ok(client.get("changes", params={"since": cursor}))["items"]
        assert [item["id"] for item in items] == [note["id"] for note in (before, *after)]
