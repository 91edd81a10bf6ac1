"""TLS, and the cause of each failure to get an answer. Every socket is the test's own."""

import asyncio
import socket
import threading

import pytest

from changes.webhooks import sender, signatures
from tests.support.environment import POSTGRES_URL
from tests.support.receiver import LOOPBACK
from tests.support.waiting import eventually
from tests.webhooks.authority import Authority
from tests.webhooks.test_delivery import verified

pytestmark = pytest.mark.skipif(bool(POSTGRES_URL), reason="is the same on each database")


@pytest.fixture(autouse=True)
def loopback(settings):
    settings.CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1"]


@pytest.fixture
def ours(tmp_path, monkeypatch):
    authority = Authority(tmp_path, "ours")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    return authority


@pytest.fixture
def port():
    """It is bound, but refuses connections until it listens."""
    with socket.socket() as it:
        it.bind(("127.0.0.1", 0))
        yield it


def url_of(port, scheme="http"):
    return f"{scheme}://127.0.0.1:{port.getsockname()[1]}/"


def post(url):
    async def run():
        it = sender.Sender()
        async with it.pool("http"), it.pool("https"):
            return await it.post(url, [signatures.new_secret()], "id", b"{}")

    return str(asyncio.run(run()))


def test_a_server_sends_over_tls_only_where_its_own_ca_vouches(make_node, receiver, tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    trusted, untrusted = receiver(tls=ours.server()), receiver(tls=theirs.server())
    node = make_node(**LOOPBACK, SSL_CERT_FILE=ours.file)
    secret = node.webhook("add", "notes", trusted.url)["secret"]
    failing = node.webhook("add", "notes", untrusted.url)["id"]
    note = node.post(node.start().register())

    [message] = eventually(trusted.messages)
    assert verified(message, secret)["data"]["id"] == note["id"]
    eventually(lambda: f"{failing} is failing" in node.log.read_text())
    assert (
        "The TLS certificate was refused: unable to get local issuer certificate. "
        "SSL_CERT_FILE can name its CA."
    ) in node.log.read_text()
    assert (untrusted.attempts, "whsec_" in node.log.read_text()) == ([], False)


@pytest.mark.parametrize(
    ("certificate", "cause"),
    [({"days_left": -1}, "has expired."), ({"address": "127.0.0.2"}, "not valid for '127.0.0.1'.")],
)
def test_a_bad_certificate_of_a_trusted_ca_is_refused(ours, receiver, certificate, cause):
    it = receiver(tls=ours.server(**certificate))
    error = post(it.url)
    assert error.startswith("The TLS certificate was refused: ")
    assert (error.endswith(cause), it.attempts) == (True, [])


def test_a_ca_file_that_cannot_be_used_is_logged(ours, receiver, caplog):
    it = receiver(tls=ours.server())
    assert (post(it.url), caplog.text) == ("HTTP 204", "")
    ours.file.unlink()
    assert "certificate was refused" in post(it.url)
    assert f"cannot use SSL_CERT_FILE, '{ours.file}'" in caplog.text


def test_a_refused_connection(port):
    assert post(url_of(port)) == "No connection: Connection refused."


@pytest.mark.parametrize(
    ("scheme", "reply", "cause"),
    [
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "TLS failed: "),
        ("https", b"", "The receiver closed the connection during the TLS handshake."),
        ("http", b"", "No valid answer: 'Server disconnected"),
        ("http", b"\x1b[2J\r\n\r\n", "No valid answer: "),
    ],
)
def test_a_receiver_that_hangs_up_or_speaks_another_protocol(port, scheme, reply, cause):
    def serve():
        with port.accept()[0] as connection:
            connection.recv(4096), connection.sendall(reply), connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass

    port.listen()
    (server := threading.Thread(target=serve, daemon=True)).start()
    error = post(url_of(port, scheme))
    server.join(30)
    assert error.startswith(cause)
    assert error.isprintable()


def test_a_name_that_dns_does_not_know(monkeypatch):
    def look_up(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert post("https://hook.invalid/") == "The DNS lookup failed: Name or service not known."


@pytest.mark.parametrize(
    ("scheme", "hanging", "awaited"),
    [
        ("http", "asyncio.BaseEventLoop.getaddrinfo", "answer from DNS"),
        ("http", "anyio.connect_tcp", "connection"),
        ("https", None, "TLS handshake"),
        ("http", None, "answer"),
    ],
)
def test_a_timeout_says_what_was_awaited(port, monkeypatch, scheme, hanging, awaited):
    port.listen()
    if hanging:
        monkeypatch.setattr(hanging, lambda *args, **kwargs: asyncio.Event().wait())

    def is_named(seconds):
        monkeypatch.setattr(sender, "ANSWER_SECONDS", seconds)
        return post(url_of(port, scheme)) == f"No {awaited} in {seconds} s."

    # On a busy machine, a short limit may end at an earlier stage.
    assert any(map(is_named, (0.2, 2, 20)))
