"""The rule for URLs, as plain functions. Nothing here looks up a name or connects."""

import pytest

from changes.errors import Refusal
from changes.webhooks.addresses import parse, permitted


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1"),
        *("0.0.0.0", "224.0.0.1", "255.255.255.255", "192.0.0.9", "198.18.0.1", "192.0.2.1"),
        *("::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff02::1", "ff0e::1", "2001:db8::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "2001::1"),
    ],
)
def test_an_address_that_is_not_public_is_refused(address):
    with pytest.raises(Refusal, match="not a public address"):
        permitted("https", "host", [address])


@pytest.mark.parametrize("address", ["1.2.3.4", "2600::1", "64:ff9b::102:304"])
def test_a_public_address_needs_https(address):
    assert permitted("https", "host", ["10.0.0.1", address]) == [address]
    with pytest.raises(Refusal, match="must be https"):
        permitted("http", "host", [address])


def test_an_allowed_network_also_takes_http(settings):
    settings.CHANGES_WEBHOOK_NETWORKS = ["10.0.0.0/8"]
    assert permitted("http", "host", ["::1", "1.2.3.4", "::ffff:10.0.0.1"]) == ["10.0.0.1"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *[(url, "malformed") for url in ("", "host/x", "ftp://host", "https://", "https://[::1")],
        *[(url, "malformed") for url in ("https://a..b", "https://h:0", "https://h:99999")],
        *[(url, "Percent-encode") for url in ("https://h/a b", "https://h/\r\nX", "https://é")],
        ("https://h\\@other", "backslash"),
        ("https://ann:secret@host", "login"),
        ("https://host/#part", "fragment"),
        ("https://host/" + "x" * 2000, "2000"),
    ],
)
def test_a_malformed_url_gets_its_cause(url, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        parse(url)
    assert "secret" not in refusal.value.message
