import json
import re

import pytest

from changes.errors import UntrackedWrite
from changes.models import Event
from notes.models import Note
from tests.support.api import get, link, ok, refused

pytestmark = pytest.mark.django_db


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


def test_a_note_comes_back_exactly_as_sent(alice):
    sent = {
        "body": "  \r\nFirst  \r\n\t<b>ﬁ 🙂</b>\n\n",
        "title": " T ",
        "topic": " DNS ",
        "kind": "request",
        "context": {"z": 2**70, "a": [1.5, None], "deep": nested(15)},
        "sources": ["https://example.org/a?b=c"],
    }
    created = alice.post(**sent)
    note = ok(get(created["url"]))
    assert created == note | {"thread_url": f"http://127.0.0.1:8000/changes?thread={note['id']}"}
    assert {name: note[name] for name in sent} == sent
    assert list(note["context"]) == ["z", "a", "deep"]
    assert note["origin"] == note["url"] == f"http://127.0.0.1:8000/notes/{note['id']}"
    assert (note["actor_id"], note["author"]) == (alice.id, "alice")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", note["created_at"])


def test_the_revision_tells_nothing_of_the_text(alice):
    assert alice.post("same")["revision"] != alice.post("same")["revision"]


def test_the_origin_stays_when_the_node_moves(alice, settings):
    note = alice.post()
    settings.FEEDSITE_URL = "https://moved.example/x"
    [item] = ok(get("/changes"))["items"]
    for shown in (ok(get(f"/notes/{note['id']}")), item):
        assert shown["origin"] == note["origin"]
        assert shown["url"] == f"https://moved.example/x/notes/{note['id']}"


@pytest.mark.parametrize(
    ("content_type", "encoding"),
    [
        ("text/plain", "utf-8"),
        ("text/markdown", "utf-8-sig"),
        ("Text/Plain; charset=UTF-16", "utf-16"),
        ("text/plain; charset=iso-8859-1", "latin-1"),
    ],
)
def test_a_text_request_is_the_body(alice, content_type, encoding):
    text = "\r\nCafé\r\nmore\r\n"
    note = ok(alice.client.generic("POST", "/notes", text.encode(encoding), content_type), 201)
    assert (note["body"], note["title"], note["kind"]) == (text, "Café", "note")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(alice, encoding):
    assert ok(alice.send("/notes", '{\r\n"body": "é"}\r\n'.encode(encoding)), 201)["body"] == "é"


def test_the_default_title_is_cut_to_fit(alice):
    assert alice.post("x" * 500)["title"] == "x" * 180


def test_a_link_matches_only_on_origin_and_revision(alice):
    parent = alice.post()
    stale = link(parent) | {"revision": "other"}
    note = alice.post(derived_from=link(parent), request=stale)
    assert note["derived_from"] == link(parent) | {"linked": True}
    assert note["request"] == stale | {"linked": False}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"body": ""}, "body"),
        ({"body": " \n"}, "body"),
        ({"body": None}, "body"),
        ({"body": 5}, "body: Expected a string"),
        ({"body": "a\0b"}, "NUL"),
        ({"body": "a\ud800"}, "lone surrogate"),
        ({"title": "x" * 181}, "title: It is over 180"),
        ({"topic": "x" * 81}, "topic: It is over 80"),
        ({"kind": "essay"}, "kind: Expected one of"),
        ({"kind": "\ud800"}, "kind"),
        ({"kind": ["note"]}, "kind"),
        ({"tittle": "x"}, "Unknown field 'tittle'"),
        ({"\ud800": "x"}, "Unknown field"),
        ({"context": []}, "context: Expected a JSON object"),
        ({"context": nested(17)}, "16 deep"),
        ({"context": {"a": "é" * 4096}}, "8 KiB"),
        ({"context": {"a\0": 1}}, "NUL"),
        ({"context": {"a": ["\udc00"]}}, "lone surrogate"),
        ({"sources": "https://example.org"}, "sources"),
        ({"sources": ["javascript:alert(1)"]}, "sources.0"),
        ({"sources": ["https://"]}, "http(s) URL"),
        ({"sources": ["https://example.org"] * 21}, "20"),
        ({"request": {"origin": "https://example.org"}}, "request.revision"),
        ({"request": {"origin": "note_1", "revision": "r"}}, "request.origin"),
        ({"derived_from": {"origin": "http://a", "revision": "r", "x": 1}}, "Unknown field 'x'"),
        ({"derived_from": "note_1"}, "derived_from"),
    ],
)
def test_an_invalid_field_is_named_and_nothing_is_stored(alice, fields, cause):
    refused(alice.send("/notes", json.dumps({"body": "x"} | fields)), 422, "invalid_field", cause)
    assert not Note.objects.exists()
    assert not Event.objects.exists()


JSON = "application/json"
BAD_REQUESTS = {
    "empty": (b"", JSON, 422, "invalid_field", "body"),
    "null": (b"null", JSON, 422, "invalid_field", "object"),
    "array": (b"[]", JSON, 422, "invalid_field", "object"),
    "cut short": (b'{"body": ', JSON, 400, "invalid_json", "line 1"),
    "not UTF-8": (b'{"body": "\xff"}', JSON, 400, "invalid_json", "utf-8"),
    "repeated": (b'{"body": "a", "body": "b"}', JSON, 400, "invalid_json", "more than once"),
    "NaN": (b'{"context": {"a": NaN}}', JSON, 400, "invalid_json", "finite"),
    "overflow": (b'{"context": {"a": 1e999}}', JSON, 400, "invalid_json", "finite"),
    "digits": (b'{"context": %s}' % (b"9" * 5000), JSON, 400, "invalid_json", "digits"),
    "deep": (b"[" * 30_000 + b"]" * 30_000, JSON, 400, "invalid_json", "nested"),
    "large": (b"x" * (64 * 1024 + 1), "text/plain", 413, "too_large", "64 KiB"),
    "form": (b"body=x", "application/x-www-form-urlencoded", 415, "unsupported_media_type", "form"),
    "bad text": (b"\xff", "text/plain", 400, "bad_request", "charset"),
    "charset": (b"x", "text/plain; charset=punycode", 415, "unsupported_media_type", "punycode"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_explained_and_nothing_is_stored(alice, case):
    data, content_type, *expected = BAD_REQUESTS[case]
    refused(alice.client.generic("POST", "/notes", data, content_type), *expected)
    assert not Note.objects.exists()


def test_a_request_of_exactly_64_kib_is_taken(alice):
    assert len(ok(alice.send("/notes", "x" * 65536, "text/plain"), 201)["body"]) == 65536


def test_a_field_in_the_query_string_is_not_silently_dropped(alice):
    refused(alice.send("/notes?topic=dns", "x", "text/plain"), 400, "invalid_parameter", "topic")


@pytest.mark.parametrize(
    "path", ["/notes/note_none", "/notes/a%00b", "/reports/x", "/notes/x/reports"]
)
def test_an_unknown_record_is_404(path):
    refused(get(path), 404, "not_found")


@pytest.mark.parametrize("write", [Note.save, Note.delete])
def test_an_announced_note_cannot_be_edited_or_deleted(alice, write):
    alice.post()
    (note := Note.objects.get()).revision = "another"
    with pytest.raises(UntrackedWrite, match="once it is announced"):
        write(note)
