"""URLs, logins and proxies."""

import base64

import httpx
import pytest

from changes.client import ClientError, destination_of, follow, name_of, transport
from changes.client.urls import identity, parse_url

PAGE = 200, {"events": [{"id": "a"}], "next_cursor": "c", "has_more": False}


@pytest.mark.parametrize(
    "url",
    [
        "http://a.example",
        "http://[FE80::1]/a/../changes",
        "HTTPS://ann:pw@A.Example:443/v1/changes/?b=2&a=x+y%2Fz#part",
        "http://[::1]:8000/a b/ü/%7e[1]|^?topic=ü:&empty=",
        "http://bücher.example:81/changes?limit=5&topic=a,b~*",
    ],
)
def test_a_feed_has_the_name_that_released_clients_stored(url):
    released = httpx.URL(url).copy_remove_param("limit")
    pairs = tuple(sorted(released.params.multi_items()))
    stored = str(released.copy_with(params=pairs, userinfo=b"", fragment=None))
    assert identity(parse_url(url)) == stored


@pytest.mark.parametrize(
    ("text", "cause"),
    [("http://straße.example/", "xn-- form"), ("postgresql://db/x?password=secret", "not an http")],
)
def test_a_url_that_could_mislead_is_refused(text, cause):
    with pytest.raises(ClientError, match=cause) as error:
        parse_url(text)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("entries", ["localhost, ::1", "localhost,*", "http://[::1]", "[::1]:81"])
def test_no_proxy_takes_addresses_urls_and_a_star(entries, monkeypatch):
    monkeypatch.setenv("no_proxy", entries)
    assert transport._is_exempt(parse_url("http://[::1]:81/"))
    assert transport._is_exempt(parse_url("http://a.example/")) == ("*" in entries)


def test_a_login_and_headers_are_sent_through_a_proxy(peer, monkeypatch):
    for name in ("NO_PROXY", "no_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", peer.url.replace("//", "//bob:pw@"))
    peer.answers += [PAGE, PAGE]
    url = peer.url.replace("//", "//ann:a%40b@")
    list(follow(url, once=True, headers={"X-Team": "one"}))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    list(follow(url, once=True))
    proxied, direct = peer.headers
    logins = [proxied[it].split()[1] for it in ("Authorization", "Proxy-Authorization")]
    assert list(map(base64.b64decode, logins)) == [b"ann:a@b", b"bob:pw"]
    assert (proxied["X-Team"], direct["Proxy-Authorization"]) == ("one", None)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("postgresql://ann:secret@db/x?sslmode=require&table=t", "postgresql://db/x?table=t"),
        ("postgres://db/x?password=secret&sslpassword=secret", "postgres://db/x"),
        ("opensearch+https://ann:secret@os:9200/orders", "opensearch+https://os:9200/orders"),
        ("copies/a@b.db", "copies/a@b.db"),
    ],
)
def test_a_destinations_name_has_no_password(text, name):
    assert name_of(text) == str(destination_of(text)) == name


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("postgresql://ann:secret/secret@db/x", "percent-encode"),
        ("postgresql://ann:secret@secret@db/x", "percent-encode"),
        ("postgresql://db/x?password=a@secret", "percent-encode"),
        ("opensearch+http://ann:12?secret@os/x", "percent-encode"),
        ("postgresql://ann:%secret@db/x", "stray %"),
        ("postgresql://ann:secret@db/x?tabel=t", "bad parameter"),
        ("postgresql://ann:secret@db/x?table=a.b.c", "one table"),
        ("postgresql://ann:secret@db/x?table=" + "t" * 55, "54 bytes"),
        ("opensearch+http://ann:secret@os/Orders*", "lowercase"),
        ("opensearch+http://ann:secret@os:9200", "alias's name"),
        ("opensearch+http://os:port/x?password=secret", "bad host"),
        ("mysql://ann:secret@db/x", "is no destination"),
        ("host=db password=secret", "looks like a login"),
        ("postgresql:/ann:secret@db/x", "looks like a login"),
    ],
)
def test_a_bad_destination_is_refused_without_its_password(text, cause):
    with pytest.raises(ClientError, match=cause) as refused:
        destination_of(text)
    assert "secret" not in f"{refused.value}{name_of(text)}"
