import pytest
from django.db import connection, transaction

from changes.recovery import journal
from notes import actions
from notes.models import Account, Note, Report
from tests.support.api import get, identities, link, ok, postgres_only, refused, sqlite_only
from tests.support.waiting import blocked_on_a_lock, eventually, in_thread

pytestmark = pytest.mark.django_db

SECRET = "zq-private"
FIELDS = {
    "body": f"{SECRET} body " * 2000,
    "title": f"{SECRET} title",
    "topic": f"{SECRET} topic",
    "context": {SECRET: SECRET},
    "sources": [f"https://example.org/{SECRET}"],
    "request": {"origin": f"https://example.org/{SECRET}", "revision": SECRET},
}


def test_only_the_author_withdraws_and_may_repeat_it(alice, bob):
    note = alice.post()
    refused(bob.withdraw(note), 403, "forbidden", "author")
    assert ok(alice.withdraw(note)) == ok(alice.withdraw(note))
    refused(bob.withdraw(note), 403, "forbidden")
    assert identities() == [("note", note["id"]), ("withdrawal", note["id"])]


def test_a_withdrawal_leaves_identities_only(alice, bob):
    note = alice.post(**FIELDS)
    report = ok(bob.report(note, evidence=SECRET, context={"a": SECRET}), 201)
    withdrawal = ok(alice.withdraw(note))

    gone = refused(get(note["url"]), 410, "withdrawn")
    assert set(gone) == {"code", "message", "request_id", *withdrawal}
    assert withdrawal | link(note) | {"id": note["id"]} == withdrawal
    refused(get(report["url"]), 404, "not_found")
    refused(get(f"{note['url']}/reports"), 404, "not_found")
    refused(alice.report(note), 404, "not_found", "withdrawn")
    assert SECRET not in str([get("/changes").content, get("/notes").content])
    assert SECRET not in str([*Note.objects.values(), *Report.objects.values()])
    assert len(identities(topic=FIELDS["topic"])) == 3


@sqlite_only
def test_withdrawn_text_is_in_none_of_sqlites_files(node):
    def files_with_secret():
        # Not those in its folders, which come and go.
        files = [path for path in node.data.iterdir() if path.is_file()]
        return [path.name for path in files if SECRET.encode() in path.read_bytes()]

    auth = node.register()
    note = node.post(auth, **FIELDS)
    report = {"revision": note["revision"], "outcome": "flag", "evidence": SECRET}
    node.http.post(f"{note['url']}/reports", json=report, headers=auth).raise_for_status()
    for _ in range(30):
        node.post(auth, "neighbour " * 50)
    assert files_with_secret()
    node.http.post(f"{note['url']}/withdraw", headers=auth).raise_for_status()
    assert files_with_secret() == []


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_report_that_commits_during_a_withdrawal_is_erased_too(alice, bob):
    note = alice.post()
    with transaction.atomic():
        reporter = Account.objects.get(uid=bob.id)
        actions.report(
            reporter, note["id"], revision=note["revision"], outcome="flag", evidence=SECRET
        )
        withdrawal = in_thread(alice.withdraw, note)
        eventually(lambda: withdrawal.done() or blocked_on_a_lock())
    ok(withdrawal.result())
    assert Report.objects.get().evidence == ""


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_report_that_arrives_during_a_withdrawal_is_refused(alice, bob):
    note = alice.post()
    with transaction.atomic():
        actions.withdraw(note["id"], operator="admin")
        report = in_thread(bob.report, note, evidence=SECRET)
        eventually(lambda: report.done() or blocked_on_a_lock())
    refused(report.result(), 404, "not_found")


def test_an_acknowledged_withdrawal_is_in_the_journal_whatever_follows_its_commit(
    alice, settings, tmp_path, django_capture_on_commit_callbacks, monkeypatch
):
    settings.CHANGES_STATE_DIR = tmp_path
    note, origin = alice.post(), journal.origin()
    # The first try dies after its commit, and the database goes after the second.
    ok(alice.withdraw(note))
    with django_capture_on_commit_callbacks() as callbacks:
        ok(alice.withdraw(note))
    monkeypatch.setattr(connection, "cursor", None)
    for callback in callbacks:
        callback()
    monkeypatch.undo()
    assert [entry.record for entry in journal.read(origin)] == [note["id"]]
