from datetime import UTC, datetime

import pytest

from changes.guard import untracked
from notes.models import Note
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db


def listed(url):
    found = []
    while url:
        page = ok(get(url))
        found += [item["id"] for item in page["items"]]
        url = page["next_url"]
    return found


def test_notes_are_listed_newest_first_and_filtered(alice, bob):
    a = alice.post(topic="DNS")["id"]
    b = bob.post(topic=" dns", kind="request")["id"]
    alice.withdraw(alice.post(topic="dns"))
    c = alice.post()["id"]
    assert listed("/notes?limit=1") == [c, b, a]
    assert listed("/notes?topic=Dns&limit=1") == [b, a]
    assert listed(f"/notes?actor_id={alice.id}") == [c, a]
    assert listed("/notes?kind=request&topic=dns") == [b]
    assert listed("/notes?actor_id=nobody") == []


def test_paging_survives_equal_times_new_notes_and_a_withdrawn_place(alice):
    notes = [alice.post() for _ in range(4)]
    with untracked():
        Note.objects.update(created_at=datetime(2020, 1, 1, tzinfo=UTC))
    next_url = ok(get("/notes", limit=2))["next_url"]
    alice.post()
    alice.withdraw(notes[2])
    assert listed(next_url) == [notes[1]["id"], notes[0]["id"]]


def test_a_page_of_large_notes_ends_early(alice):
    ids = [alice.post("x" * 60_000)["id"] for _ in range(20)]
    assert len(ok(get("/notes"))["items"]) == 16
    assert listed("/notes") == ids[::-1]


@pytest.mark.parametrize(("count", "first_page"), [(3, 3), (12, 5)])
def test_a_page_is_measured_in_characters_not_bytes(alice, monkeypatch, count, first_page):
    monkeypatch.setattr("notes.api.listing.PAGE_CHARACTERS", 50)
    ids = [alice.post("\U0001f600" * 10)["id"] for _ in range(count)]
    assert len(ok(get("/notes"))["items"]) == first_page
    assert listed("/notes") == ids[::-1]


def test_reports_are_listed_oldest_first(alice, bob):
    note = alice.post()
    reports = [ok(author.report(note), 201)["id"] for author in (bob, alice)]
    assert listed(f"/notes/{note['id']}/reports?limit=1") == reports


@pytest.mark.parametrize("query", ["kind=essay", "after=nothing", "topik=dns", "limit=0"])
def test_a_bad_filter_is_refused(query):
    refused(get(f"/notes?{query}"), 400, "invalid_parameter", query.split("=")[0])
