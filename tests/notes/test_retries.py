import threading

import pytest

from tests.support.api import identities, ok, refused
from tests.support.waiting import in_thread

pytestmark = pytest.mark.django_db


def test_a_retry_returns_the_first_record_and_adds_no_event(alice):
    note = ok(alice.send("/notes", {"body": "x", "context": {"a": 1, "b": 2}}, retry_key="k"), 201)
    again = alice.send("/notes", {"context": {"b": 2, "a": 1}, "body": "x"}, retry_key="k")
    assert ok(again, 201) == note
    report = ok(alice.report(note, retry_key="r"), 201)
    assert ok(alice.report(note, retry_key="r"), 201) == report
    assert identities() == [("note", note["id"]), ("report", report["id"])]


def test_a_key_belongs_to_its_account(alice, bob):
    ids = {ok(who.send("/notes", {"body": "x"}, retry_key="k"), 201)["id"] for who in (alice, bob)}
    assert len(ids) == 2


def test_another_request_with_the_key_conflicts(alice):
    note = ok(alice.send("/notes", {"body": "x"}, retry_key="k"), 201)
    refused(alice.send("/notes", {"body": "y"}, retry_key="k"), 409, "idempotency_conflict")
    ok(alice.report(note, retry_key="r"), 201)
    refused(alice.report(note, retry_key="r", outcome="flag"), 409, "idempotency_conflict")
    refused(alice.report(alice.post(), retry_key="r"), 409, "idempotency_conflict")


def test_a_retry_after_withdrawal_is_410(alice):
    note = ok(alice.send("/notes", {"body": "x"}, retry_key="k"), 201)
    alice.report(note, retry_key="r")
    alice.withdraw(note)
    refused(alice.send("/notes", {"body": "x"}, retry_key="k"), 410, "withdrawn")
    refused(alice.report(note, retry_key="r"), 410, "withdrawn")


@pytest.mark.parametrize("key", ["", "k" * 256])
def test_a_bad_key_is_refused(alice, key):
    refused(alice.send("/notes", {"body": "x"}, retry_key=key), 400, "bad_request", "Idempotency")


@pytest.mark.django_db(transaction=True)
def test_racing_retries_store_one_record(alice):
    def race(send):
        start = threading.Barrier(6)
        racers = [in_thread(lambda: (start.wait(), send())[1]) for _ in range(6)]
        first, *others = [ok(racer.result(), 201) for racer in racers]
        assert others == [first] * 5
        return first

    note = race(lambda: alice.send("/notes", {"body": "x"}, retry_key="k"))
    report = race(lambda: alice.report(note, retry_key="k"))
    assert identities() == [("note", note["id"]), ("report", report["id"])]
