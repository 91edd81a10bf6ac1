import pytest

from notes.models import Report
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db


def test_a_report_is_stored_and_announced(alice, bob):
    note = alice.post()
    report = ok(bob.report(note, evidence="e" * 12_000, context={"os": "any"}), 201)
    assert ok(get(report["url"])) == report
    assert (report["note_id"], report["author"], report["context"]) == (
        note["id"],
        "bob",
        {"os": "any"},
    )
    item = ok(get("/changes"))["items"][1]
    shared = ("id", "origin", "revision", "note_id", "note_origin", "url")
    assert {name: item[name] for name in shared} == {name: report[name] for name in shared}
    assert item["occurred_at"] == report["created_at"]


def test_another_revision_and_a_second_report_conflict(alice, bob):
    note = alice.post()
    refused(bob.report(note, revision="old"), 409, "revision_mismatch", note["revision"])
    ok(bob.report(note), 201)
    refused(bob.report(note, outcome="failed"), 409, "already_reported")
    assert Report.objects.count() == 1


@pytest.mark.parametrize(
    "fields", [{"outcome": "great"}, {"evidence": "e" * 12_001}, {"revision": 1}, {"score": 1}]
)
def test_an_invalid_field_is_named(alice, fields):
    refused(alice.report(alice.post(), **fields), 422, "invalid_field", *fields)
    assert not Report.objects.exists()
