"""How the index follows the notes, and what is said while it does not."""

from contextlib import suppress

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from changes.errors import Refusal
from changes.log.numbering import number_all
from changes.models import Event, Head
from changes.recovery import epochs
from changes.utils import sql
from notes.feeds import feed
from notes.models import Note, SearchBlock, Withdrawal
from notes.search import indexer, terms
from notes.search.backends import store
from tests.admin.forms import words
from tests.search.searching import found, index, line, load, state, write
from tests.support.api import ok, postgres_only, sqlite_only
from tests.support.waiting import eventually, in_thread


def stored_with(word):
    """The keys that the index itself holds, withdrawn or not."""
    blocks = SearchBlock.objects.exclude(newest_at=None)
    return [key for block in blocks for key in store.matches(block, terms.of_query(word))]


def test_an_incomplete_index_says_so_and_shows_its_progress(
    alice, small_blocks, tmp_path, admin_client
):
    def pages():
        return words(admin_client.get("/board?q=word")), words(admin_client.get("/admin/"))

    load(tmp_path, [line("word") for _ in range(20)])
    assert state() == "building"
    (steps := indexer.Indexer()).read_feed()
    steps.work_on_a_block()
    left = 20 - len(found("word"))
    assert 0 < left < 20
    board, status = pages()
    assert f"being built, so notes may be missing. About {left} are" in board
    assert f"Still to be indexed: about {left} notes" in status
    assert "Everything is in step" not in status
    index()
    board, status = pages()
    assert (state(), len(found("word")), "index" in board) == ("current", 20, False)
    assert "has every published note" in status
    alice.post("word")
    assert state() == "behind"
    assert "may not be found yet" in pages()[0]
    index()
    assert (state(), len(found("word"))) == ("current", 21)


def test_an_idle_indexer_only_reads(alice, bob):
    index()
    bob.report(note := alice.post())
    alice.withdraw(note)
    index()
    with CaptureQueriesContext(connection) as queries:
        indexer.catch_up()
    assert (len(queries), state()) == (3, "current")


def test_a_withdrawn_note_is_never_found_and_leaves_the_index(alice):
    first, second, kept = (alice.post("word") for _ in range(3))
    index()
    ok(alice.withdraw(first))
    assert (found("word"), len(stored_with("word"))) == ([kept["id"], second["id"]], 3)
    index()
    assert len(stored_with("word")) == 2
    ok(alice.withdraw(second))
    index()
    assert (found("word"), len(stored_with("word"))) == ([kept["id"]], 2)
    SearchBlock.objects.update(purged_at=SearchBlock.objects.get().purged_at - indexer.PURGE_GAP)
    index()
    assert (found("word"), len(stored_with("word"))) == ([kept["id"]], 1)


def test_a_rebuild_hides_no_note_and_loses_no_write(alice, monkeypatch):
    monkeypatch.setattr(indexer, "NOTES", 2)
    monkeypatch.setattr(indexer, "PURGE_GAP", indexer.PURGE_GAP * 0)
    notes = [alice.post("word") for _ in range(7)]
    index()
    alice.withdraw(notes.pop())
    number_all(feed)
    (steps := indexer.Indexer()).read_feed()
    for _ in range(2):
        steps.work_on_a_block()
        assert (state(), len(found("word"))) == ("current", 6)
    alice.withdraw(notes.pop(0))
    notes.append(alice.post("word"))
    index()
    assert found("word") == [note["id"] for note in reversed(notes)]
    assert len(stored_with("word")) == 6


def test_a_process_that_was_overtaken_stores_nothing(alice, monkeypatch):
    note, tokens_of = alice.post("word"), terms.of_note

    def withdraw_meanwhile(row):
        monkeypatch.setattr(terms, "of_note", tokens_of)
        alice.withdraw(note)
        index()
        return tokens_of(row)

    monkeypatch.setattr(terms, "of_note", withdraw_meanwhile)
    (steps := indexer.Indexer()).read_feed()
    with suppress(indexer.Overtaken):
        steps.work_on_a_block()
    assert stored_with("word") == []


@postgres_only
@pytest.mark.django_db(transaction=True)
def test_a_note_that_commits_after_a_later_one_is_found(alice, bob):
    index()
    with transaction.atomic():
        slow = alice.post("word")["id"]
        quick = in_thread(bob.post, "word").result()["id"]
        in_thread(index).result()
    assert found("word") == [quick]
    index()
    assert found("word") == [quick, slow]


@postgres_only
def test_a_role_that_does_not_own_the_tables_keeps_the_index(alice):
    gone, kept = alice.post("word"), alice.post("word")
    alice.withdraw(gone)
    number_all(feed)
    sql.run("""CREATE ROLE indexer; GRANT USAGE ON SCHEMA public TO indexer;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO indexer;
        SET LOCAL ROLE indexer""")
    indexer.catch_up()
    assert found("word") == [kept["id"]]


@pytest.mark.parametrize("loss", ["epoch", "pruning"])
def test_it_is_built_anew_when_events_are_lost(alice, loss):
    gone = alice.post("word")
    index()
    alice.withdraw(gone)
    missed = alice.post("word")["id"]
    number_all(feed)
    if loss == "epoch":
        epochs.rotate(by="test", reason="a drill")
    else:
        last = Event.objects.filter(feed="notes").latest("position")
        Head.objects.filter(feed="notes").update(pruned=last.position, pruned_tag=last.tag)
        Event.objects.filter(feed="notes").delete()
    assert state() == "building"
    index()
    assert (state(), found("word"), len(stored_with("word"))) == ("current", [missed], 1)


def test_forget_cannot_take_an_event_from_the_index(alice):
    note = alice.post("word")
    index()
    alice.withdraw(note)
    for model in (Note, Withdrawal):
        with pytest.raises(Refusal):
            feed.forget(model, note["id"])
    index()
    assert stored_with("word") == []


def served(node, q):
    """The ids that a server finds, once its index is current."""

    def current():
        page = node.get("/notes", q=q).json()
        return page.get("index") == "current" and page

    return [item["id"] for item in eventually(current)["items"]]


def test_a_server_indexes_imports_and_restores(make_node, tmp_path):
    other, backup = make_node(), tmp_path / "backup"
    other.run("import", write(tmp_path / "export", lines := [line("theirs")]))
    other.run("backup", backup)
    node = make_node().start()
    ours = node.post(node.register(), "ours")["id"]
    assert served(node, "ours") == [ours]
    # Both notes have the same primary key.
    node.run("restore", backup, "--no-input")
    assert (served(node, "theirs"), served(node, "ours")) == ([lines[0]["id"]], [])
    node.run("import", write(tmp_path / "export", [later := line("theirs", 5)]))
    assert served(node, "theirs") == [later["id"], lines[0]["id"]]


@sqlite_only
def test_a_withdrawn_word_leaves_sqlites_files_and_is_in_no_backup(node, tmp_path):
    # FTS5 leaves out the start that a token shares with the one before it.
    word, trace = b"zqprivate", terms.of_query("zqprivate")[0][4:].encode()

    def is_in_files(text):
        return any(text in it.read_bytes() for it in node.data.iterdir() if it.is_file())

    auth = node.register()
    note = node.post(auth, "zqprivate and more")
    for number in range(30):
        node.post(auth, f"neighbour {number} and more")
    assert served(node, "zqprivate") == [note["id"]]
    assert is_in_files(trace)
    node.run("backup", tmp_path / "backup")
    assert trace not in (tmp_path / "backup").read_bytes()
    node.http.post(f"{note['url']}/withdraw", headers=auth).raise_for_status()
    assert not is_in_files(word)
    eventually(lambda: not is_in_files(trace))
    assert len(served(node, "more")) == 30
