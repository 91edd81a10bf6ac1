import pytest

from changes.recovery import epochs
from tests.support.api import get, identities, link, ok, read_all, refused

pytestmark = pytest.mark.django_db


def test_the_envelope_and_an_item(alice):
    note = alice.post(topic="dns")
    page = ok(get("/changes", topic="dns"))
    assert page == {
        "items": [
            {
                "sequence": page["items"][0]["sequence"],
                "type": "note",
                **{name: note[name] for name in ("id", "origin", "revision", "url")},
                "note_id": note["id"],
                "note_origin": note["origin"],
                "occurred_at": note["created_at"],
            }
        ],
        "next_cursor": page["next_cursor"],
        "next_url": f"{page['node']}/changes?topic=dns&since={page['next_cursor']}&limit=100",
        "has_more": False,
        "poll_after_seconds": 10,
        "node": "http://127.0.0.1:8000",
    }
    assert 0 < page["items"][0]["sequence"] < 2**53


def test_since_now_is_a_checkpoint_and_an_empty_page_keeps_it(alice):
    alice.post()
    checkpoint = ok(get("/changes", since="now"))
    assert checkpoint["items"] == []
    assert ok(get(checkpoint["next_url"])) == checkpoint
    later = alice.post()
    assert identities(since=checkpoint["next_cursor"]) == [("note", later["id"])]


def test_a_page_with_more_behind_it_says_to_come_straight_back(alice):
    alice.post(), alice.post()
    page = ok(get("/changes", limit=1))
    assert (page["has_more"], page["poll_after_seconds"]) == (True, 0)
    assert ok(get(page["next_url"]))["has_more"] is False


def test_next_url_keeps_a_topic_that_needs_quoting(alice):
    topic = "a&b=c #ü+%"
    url = ok(get("/changes", topic=topic))["next_url"]
    note = alice.post(topic=topic)
    assert [item["id"] for item in ok(get(url))["items"]] == [note["id"]]


def test_a_topic_may_arrive_unquoted(alice):
    alice.post(topic="café")
    assert len(ok(get("/changes?topic=café"))["items"]) == 1


def test_a_withdrawn_root_can_still_be_followed_and_linked(alice):
    root = alice.post()
    alice.withdraw(root)
    reply = alice.post(request=link(root))
    expected = [("note", root["id"]), ("withdrawal", root["id"]), ("note", reply["id"])]
    assert identities(thread=root["id"]) == expected


@pytest.mark.parametrize("query", ["thread=note_x", "actor_id=act_x", "thread=x&since=now"])
def test_an_unknown_thread_or_account_is_404(query):
    refused(get(f"/changes?{query}"), 404, "not_found", "There is no")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        *[
            (f"limit={n}", "limit")
            for n in ("0", "501", "1.0", "%2B5", "1_0", "٥", "-1", "9" * 5000)
        ],
        ("limit=", "empty"),
        ("topic=%20", "empty"),
        ("topic", "empty"),
        ("topic=a%00", "NUL"),
        ("topic=%ff", "UTF-8"),
        ("limit=1&limit=1", "more than once"),
        ("topik=dns", "topik"),
        ("format=json", "format"),
        ("topic=a&thread=b", "one scope"),
        ("wait=0", "wait"),
        ("wait=51", "wait"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_parameter_is_400(client, query, cause):
    response = client.get("/changes", QUERY_STRING=query.replace("٥", "%D9%A5"))
    refused(response, 400, "invalid_parameter", cause)


@pytest.mark.parametrize(
    "since", ["", "x", "NOW", "é", "A" * 200, "ZTNmYTg1ZjY0NTcxNzQ1NjIuczQyMQ"]
)
def test_a_malformed_or_foreign_cursor_is_400(since):
    refused(get("/changes", since=since), 400, "invalid_cursor")


def test_a_cursor_fixes_its_scope(alice):
    whole, scoped = read_all()[1], read_all(topic="a")[1]
    for params in [
        {"since": whole, "topic": "a"},
        {"since": scoped},
        {"since": scoped, "topic": "b"},
        {"since": scoped, "actor_id": alice.id},
    ]:
        refused(get("/changes", **params), 400, "cursor_scope_mismatch")
    ok(get("/changes", since=scoped, topic=" A"))


def test_after_a_rotation_a_reader_can_resume_or_replay(alice):
    old = alice.post(topic="a")
    url = ok(get("/changes", topic="a", limit=5))["next_url"]
    epochs.rotate(by="test", reason="drill")
    body = refused(get(url), 410, "cursor_expired", "another epoch")
    new = alice.post(topic="a")
    assert body["resync"]
    assert body["next_cursor"] in body["next_url"]
    assert body["replay_url"] == "http://127.0.0.1:8000/changes?topic=a&limit=5"
    assert [item["id"] for item in ok(get(body["next_url"]))["items"]] == [new["id"]]
    assert [item["id"] for item in ok(get(body["replay_url"]))["items"]] == [old["id"], new["id"]]


def test_a_server_that_cannot_hold_requests_answers_wait_at_once():
    page = ok(get("/changes", wait=50))
    assert page["poll_after_seconds"] == 10
    assert page["next_url"].endswith("&wait=50")
