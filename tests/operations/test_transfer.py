import io
import json
import random

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

from changes.models import Event
from notes import accounts, actions, moderation
from notes.models import Account, Note, Report
from notes.transfer import exporting, spool, storing
from tests.support.api import get, identities, link, ok, read_all, refused

pytestmark = pytest.mark.django_db(transaction=True)

THEN = "2020-02-03T04:05:06.789Z"


def identity(id):
    return {"id": id, "origin": f"https://peer.example/n/{id}", "revision": f"rev of {id}"}


def note(id, **fields):
    authored = {"actor_id": "peer-bot", "author": "Peer", "created_at": THEN}
    return {"type": "note", **identity(id), **authored, "body": f"text of {id}", **fields}


def report(id, on, **fields):
    about = {"note_id": on, "revision": identity(on)["revision"], "outcome": "worked"}
    line = note(id, type="report", **about, evidence=f"evidence on {on}")
    del line["body"]
    return line | fields


def withdrawal(id, **fields):
    return {"type": "withdrawal", **identity(id), "withdrawn_at": THEN, **fields}


@pytest.fixture
def load(tmp_path):
    def load(*lines, raw=None):
        text = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
        (tmp_path / "in").write_bytes(raw or text.encode())
        call_command("import", tmp_path / "in", stdout=(out := io.StringIO()))
        return out.getvalue()

    return load


@pytest.fixture
def exported(tmp_path):
    def exported():
        call_command("export", tmp_path / "out", stdout=io.StringIO())
        return [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]

    return exported


def test_a_rebuilt_node_has_the_same_records_and_a_new_feed(alice, bob, load, exported):
    root = alice.post(
        "é\r\n\u2028🙂", topic="dns", context={"n": 2**70}, sources=["http://a.example"]
    )
    reply, gone = (bob.post("private", topic="dns", request=link(root)) for _ in range(2))
    urls = [root["url"], reply["url"], ok(bob.report(root, evidence="e"), 201)["url"]]
    bob.withdraw(gone)
    records, cursor, lines = [ok(get(url)) for url in urls], read_all()[1], exported()
    assert [line["type"] for line in lines] == ["note", "note", "withdrawal", "report"]

    call_command("flush", interactive=False)
    assert load(*lines) == "Records read: 4. New notes: 2, reports: 1, withdrawals: 1.\n"
    assert [ok(get(url)) for url in urls] == records
    assert exported() == lines
    refused(get("/changes", since=cursor), 410, "cursor_expired")
    refused(alice.send("/notes", {"body": "x"}), 401, "unauthorized")
    for scope in ({"topic": "dns"}, {"thread": root["id"]}, {"actor_id": alice.id}):
        assert ("withdrawal", gone["id"]) in identities(**scope)
    call_command("verify_feed")


def test_export_pipes_into_import(make_node, shared_node):
    lines, target = shared_node.run("export", "-").stdout, make_node()
    target.run("import", "-", input=lines)
    assert target.run("export", "-").stdout == lines != ""


@pytest.mark.parametrize("seed", range(3))
def test_parents_are_stored_first_whatever_the_order(load, monkeypatch, seed):
    monkeypatch.setattr(spool, "CHUNK_BYTES", 2000)
    chain = [note(f"n{n}", derived_from=link(identity(f"n{n - 1}"))) for n in range(30)]
    lines = [*chain, report("r", "n3"), withdrawal("n3")]
    random.Random(seed).shuffle(lines)
    load(*lines)
    assert [id for type, id in identities() if type == "note"] == [line["id"] for line in chain]
    assert identities(thread="n7") == [("note", "n7"), ("note", "n8")]
    assert [type for type, id in identities() if id in ("n3", "r")] == [
        "note",
        "report",
        "withdrawal",
    ]
    assert ok(get("/notes/n0"))["derived_from"]["linked"] is False


def test_notes_are_stored_oldest_first_and_a_withdrawal_keeps_its_place(load, exported):
    load(
        note("d", created_at="2020-01-01T11:00:00.5Z"),
        note("a", created_at="2020-01-01T12:00:00+02:00"),
        withdrawal("b"),
        note("c", created_at="2020-01-01T11:00:00Z"),
        note("e", created_at="2019-01-01T00:00:00Z", request=link(identity("d"))),
    )
    assert [line["id"] for line in exported()] == list("abcde")


def test_a_revision_that_looks_like_json_stays_text_in_the_feed(load):
    load(note("a", revision=(revision := '\n","url":"/\\')))
    assert [item["revision"] for item in read_all()[0]] == [revision]


def test_a_circle_of_links_is_stored(load):
    load(*[note(a, request=link(identity(b))) for a, b in ("ab", "ba", "cc")])
    assert [ok(get(f"/notes/{id}"))["request"]["linked"] for id in "abc"] == [True, False, False]


def test_another_nodes_fields_are_kept_and_exported_again(load, exported):
    unused = {
        "license": "CC-BY-4.0",
        "tags": [{"weight": 2**70}],
        "sources": [{"url": "https://example.org/a", "title": "A"}],
        "request": link(identity("absent")) | {"id": "absent"},
    }
    load(note("café-1.0", created_at="2020-02-03T05:05:06.789+01:00", **unused))
    [item] = read_all()[0]
    shown = ok(get(item["url"]))
    assert (shown["sources"], shown["created_at"]) == (["https://example.org/a"], THEN)
    assert (item["occurred_at"], item["revision"]) == (THEN, "rev of café-1.0")
    assert "license" not in shown
    [line] = exported()
    assert line | unused == line
    assert Account.objects.get().key_hash == ""


def test_a_withdrawal_alone_gives_one_event_and_its_note_never_returns(load, exported):
    load(withdrawal("a", body="text of a", summary="text of a"))
    load(note("a"), report("r", "a"))
    assert identities() == [("withdrawal", "a"), ("report", "r")]
    refused(get("/notes/a"), 410, "withdrawn")
    assert exported() == [withdrawal("a")]
    assert Report.objects.get().evidence == ""


def test_a_withdrawal_erases_what_an_earlier_import_stored(load):
    lines = [note("a", license="text of a"), report("r", "a")]
    load(*lines)
    load(withdrawal("a"))
    load(*lines)
    stored = str([*Note.objects.values(), *Report.objects.values()])
    assert "text of" not in stored
    assert "evidence on" not in stored


def test_a_withdrawal_keeps_its_own_fields_but_not_its_notes(load, exported):
    load(withdrawal("a", reason="typo", summary="text of a"), note("a", summary="text of a"))
    assert exported() == [withdrawal("a", reason="typo", feed_scopes={"actor_id": "peer-bot"})]


def test_an_author_first_met_in_a_withdrawal_keeps_the_label(load):
    gone = withdrawal("a", feed_scopes={"actor_id": "other"})
    load(gone, note("b"), report("r", "b", actor_id="other", author="Other"))
    assert ok(get("/reports/r"))["author"] == "Other"


def test_an_interrupted_import_resumes_without_duplicates(load, monkeypatch):
    lines = [*(note(f"n{n}") for n in range(10)), report("r", "n1"), withdrawal("n8"), note("n2")]
    monkeypatch.setattr(spool, "CHUNK_BYTES", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(storing, "store_withdrawals", lambda lines: 1 // (not lines))
        with pytest.raises(ZeroDivisionError):
            load(*lines)
    assert 0 < Note.objects.count() < 10
    load(*lines)
    assert load(*lines) == "Records read: 13. New notes: 0, reports: 0, withdrawals: 0.\n"
    assert len(identities()) == len(set(identities())) == 12


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    line = json.dumps(note("a", type="Note", body="é"), ensure_ascii=False)
    load(raw=f"\r\n{line}\r\n  \r\n".encode(encoding))
    assert ok(get("/notes/a"))["body"] == "é"


BAD_LINES = {
    "not one JSON object": '{"type": "note"',
    "one object on each line": "[",
    "Expected a JSON object": "5",
    "is stored as id 'stored'": note("stored", body="another text"),
    "nested too deeply": '{"a":' * 5000,
    "over 1 MiB": note("b", body="x" * 2**20),
    "revision: It is over": note("b", revision="r" * 3000),
    "does not use are over": note("b", license="x" * 2**18),
    "type: Expected one of": note("b", type="comment"),
    "id: Expected": note("a/b"),
    "created_at: Expected a time with its zone": note("b", created_at="2020-01-01 00:00"),
    "body: It contains a NUL": note("b", body="\0"),
    "a lone surrogate": note("b", license="\ud800"),
    "sources.0": note("b", sources=[{"title": "no url"}]),
    "contradicts line 1": note("a", body="another text"),
    "has its id or origin": withdrawal("a", revision="other"),
    "'nowhere' is neither here nor in the file": report("r", "nowhere"),
    "A different note is stored": note("stored", origin="https://third.example/stored"),
}


@pytest.mark.parametrize("cause", BAD_LINES)
@pytest.mark.portable
def test_a_bad_line_is_reported_by_number_before_anything_is_written(load, cause):
    load(note("stored"))
    with pytest.raises(CommandError, match=r"^Line 3: ") as caught:
        load(note("a"), "", BAD_LINES[cause])
    assert cause in str(caught.value)
    assert Note.objects.count() == Event.objects.count() == 1


def test_bytes_that_are_not_utf8_are_reported_by_line(load):
    with pytest.raises(CommandError, match="Line 2: It is not valid UTF-8"):
        load(raw=json.dumps(note("a")).encode() + b'\n{"body": "caf\xe9"}\n')


def test_what_other_boards_accept_is_imported(load, exported):
    fields = {"sources": ["https://a.example/a b"], "context": {"text": "漢" * 3000}}
    load(note("a", **fields), report("r", "a", context=fields["context"]))
    assert [line["context"] for line in exported()] == [fields["context"]] * 2
    assert exported()[0]["sources"] == fields["sources"]


def test_an_export_has_no_line_break_inside_a_record_and_is_read_back(load, exported, tmp_path):
    breaks = "x" + "\x85\u2028\u2029" * 43_000
    load(raw=json.dumps(note("a", body=breaks, licence=breaks), ensure_ascii=False).encode())
    [line] = exported()
    assert len((tmp_path / "out").read_text().splitlines()) == 1
    assert (line["body"], line["licence"]) == (breaks, breaks)
    assert "Records read: 1." in load(raw=(tmp_path / "out").read_bytes())


def test_erasures_travel_to_a_node_that_has_the_text_and_on_from_there(load, exported):
    first = [note("a"), report("r", "a"), note("gone", actor_id="other", author="Other")]
    load(*first)
    with transaction.atomic():
        moderation.erase([Report.objects.get().pk])
        actions.withdraw("gone", operator="moderator")
        for account in Account.objects.all():
            accounts.erase_label(account)
        later = list(map(json.loads, exporting._records()))
        transaction.set_rollback(True)

    assert "Peer" in str(exported())
    for lines in (later, first):
        load(*lines)
        assert exported() == later
    assert set(Account.objects.values_list("label", flat=True)) == {""}
    assert Report.objects.get().evidence == ""
