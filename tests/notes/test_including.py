"""`include=record`, a thread's notes, and replacing a key."""

import pytest

from changes.errors import Refusal
from notes import accounts, actions, moderation
from notes.models import Account, Report
from tests.support.api import get, identities, link, ok, read_all, refused


def erase(report):
    moderation.erase([Report.objects.get(uid=report["id"]).pk])


def test_each_item_has_what_its_url_gives_now(alice, bob):
    kept, gone = (alice.post(context={"url": "/theirs", "line": "a\nb"}) for _ in range(2))
    reports = [ok(bob.report(note, evidence="seen"), 201) for note in (kept, gone)]
    alice.withdraw(gone)
    page = ok(get("/changes", include="record"))
    now = [ok(get(f"/notes/{kept['id']}")), None, reports[0], None, None]
    assert [item.pop("record") for item in page["items"]] == now
    assert page["items"] == read_all()[0]
    assert page["next_url"].endswith("&include=record")
    refused(get("/changes", include="all"), 400, "invalid_parameter", "must be record")
    refused(get("/v1/changes", include="record"), 400, "invalid_parameter", "Unknown")


def test_only_those_readers_hear_of_an_erasure_and_the_others_keep_their_cursor(alice, bob):
    note = alice.post(topic="t")
    reports = [ok(author.report(note, evidence="rude"), 201) for author in (alice, bob)]
    before, cursor = read_all()
    for report in [*reports, reports[0]]:
        erase(report)
    page = ok(get("/changes", since=cursor, limit=1))
    assert (page["items"], page["next_cursor"], page["has_more"]) == ([], cursor, False)
    assert read_all(limit=1) == (before, cursor)
    assert len(identities(topic="t")) == 3
    for scope in ({}, {"topic": "t"}):
        told = [
            (i["type"], i["url"], i["record"]["evidence"])
            for i in read_all(include="record", limit=1, **scope)[0][3:]
        ]
        assert told == [("erasure", report["url"], "") for report in reports]
    later = alice.post()
    assert identities(since=cursor, limit=1) == [("note", later["id"])]


def test_those_who_follow_only_a_reports_author_hear_that_it_went_with_its_note(alice, bob):
    report = ok(bob.report(note := alice.post()), 201)
    alice.withdraw(note)
    assert identities(actor_id=bob.id) == [("report", report["id"])]
    told = [
        (item["type"], item["record"]) for item in read_all(actor_id=bob.id, include="record")[0]
    ]
    assert told == [("report", None), ("erasure", None)]
    assert [type for type, _ in identities(include="record")] == ["note", "report", "withdrawal"]


@pytest.mark.parametrize("letter", ["a", "漢"])
def test_a_page_ends_early_at_2_mb(alice, letter):
    author = Account.objects.get()
    notes = [actions.publish(author, body=letter * 30_000).uid for _ in range(70)]
    response = get("/changes", include="record")
    assert (1_800_000 < len(response.content) <= 2_000_000, response.json()["has_more"]) == (
        True,
        True,
    )
    assert [item["record"]["id"] for item in read_all(include="record")[0]] == notes


def test_a_threads_published_notes_newest_first(alice):
    root = alice.post()
    linked = [alice.post(**{name: link(root)}) for name in ("request", "derived_from", "request")]
    alice.post(request=link(linked[0]))
    alice.withdraw(linked.pop(1))
    found, url = [], f"/notes?thread={root['id']}&limit=1"
    while url:
        page = ok(alice.client.get(url))
        found, url = found + [note["id"] for note in page["items"]], page["next_url"]
    assert found == [note["id"] for note in (*reversed(linked), root)]
    refused(get("/notes", thread="nothing"), 404, "not_found")


def test_the_present_key_replaces_itself_once(alice):
    answer = ok(alice.send("/account/key"))
    assert accounts.authenticate(answer["key"]).uid == answer["actor_id"] == alice.id
    refused(alice.send("/account/key"), 401, "unauthorized")
    # As when two requests have both been let in.
    with pytest.raises(Refusal, match="just been replaced"):
        accounts.replace_key(Account.objects.get(), alice.key)
