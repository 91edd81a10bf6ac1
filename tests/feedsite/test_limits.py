import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network

import pytest

from feedsite.web import proxies
from tests.support.api import ok, refused


@pytest.fixture
def status(db, client, limits, settings):
    settings.RATE_LIMITS = {**settings.RATE_LIMITS, "reads": "1/m"}
    settings.TRUSTED_PROXIES = [ip_network("10.0.0.0/8")]

    def status(peer, forwarded=""):
        headers = {"X-Forwarded-For": forwarded} if forwarded else {}
        return client.get("/changes", REMOTE_ADDR=peer, headers=headers).status_code

    return status


def test_retry_after_is_true(status, client, limits):
    status("127.0.0.1")
    response = client.get("/changes")
    refused(response, 429, "rate_limited", "1 reads a minute per address")
    limits.now += int(response["Retry-After"]) - 1
    assert status("127.0.0.1") == 429
    limits.now += 1
    assert status("127.0.0.1") == 200


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (("192.0.2.1", "198.51.100.1"), ("192.0.2.1", "198.51.100.2"), True),
        (("10.0.0.1", "198.51.100.1"), ("10.0.0.1", "198.51.100.2"), False),
        (("10.0.0.1", "192.0.2.1, 198.51.100.1"), ("10.0.0.2", "x, 198.51.100.1, 10.0.0.3"), True),
        (("10.0.0.1", "junk"), ("10.0.0.1", "198.51.100.1, other junk"), True),
        (("::ffff:192.0.2.1",), ("::ffff:192.0.2.2",), False),
        (("::ffff:192.0.2.1",), ("192.0.2.1",), True),
        (("2001:db8::1",), ("2001:db8::2",), True),
        (("2001:db8:1::1",), ("2001:db8:2::1",), False),
    ],
)
def test_who_shares_a_budget(status, first, second, shared):
    assert (status(*first), status(*second)) == (200, 429 if shared else 200)


@pytest.mark.parametrize(
    ("hops", "client"),
    [
        ("192.0.2.9, 192.0.2.1, 10.0.0.2", "192.0.2.1"),
        ("::FFFF:192.0.2.1", "192.0.2.1"),
        ("2001:DB8:0::1%eth0", "2001:db8::1"),
        *((bad, "10.0.0.1") for bad in ("192.0.2", "0x7f.0.0.1", "192.0.2.1:80", "é", "1.1.1.1\0")),
    ],
)
def test_a_forwarded_address_has_one_spelling_or_is_ignored(settings, hops, client):
    settings.TRUSTED_PROXIES = [ip_network("10.0.0.0/8")]
    assert proxies.client_of("10.0.0.1", hops, "") == (client, "http")


def test_notes_are_limited_per_account(alice, bob, limits):
    note = [alice.post() for _ in range(60)][0]  # noqa: RUF015
    refused(alice.send("/notes", {"body": "x"}), 429, "rate_limited", "60 notes a minute")
    ok(alice.report(note), 201)
    ok(alice.withdraw(note))
    bob.post()


def test_registrations_are_limited_per_address(db, client, limits):
    statuses = [client.generic("POST", "/register").status_code for _ in range(61)]
    assert statuses == [201] * 60 + [429]


@pytest.mark.parametrize("path", ["/changes", "/v1/changes"])
def test_the_61st_request_is_429_with_four_workers(make_node, path):
    rates = {"FEEDSITE_LIMIT_READS": "60/d", "FEEDSITE_LIMIT_DIRECTORY": "60/d"}
    node = make_node(FEEDSITE_RATE_LIMITS="on", **rates).start("--workers", 4)
    # Once a day this address's window turns over, which must not happen halfway.
    if (left := (zlib.crc32(b"127.0.0.1") - time.time()) % 86400) < 20:
        time.sleep(left + 2)

    def ask(n):
        return node.http.get(path, headers={"X-Forwarded-For": f"192.0.2.{n}"}).status_code

    with ThreadPoolExecutor(8) as pool:
        assert Counter(pool.map(ask, range(100))) == {200: 60, 429: 40}
    assert "FEEDSITE_TRUSTED_PROXIES" in node.log.read_text()
