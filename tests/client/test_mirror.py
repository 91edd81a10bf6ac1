"""A mirror ends equal to its source."""

import random
import sqlite3
import subprocess
from contextlib import closing

import pytest

from changes.client.commands import headers_of
from feedsite.client import ClientError, mirror
from tests.support.docs import code_blocks
from tests.support.environment import clean_environment
from tests.support.mirrors import board, rows
from tests.support.node import MANAGE
from tests.support.waiting import eventually

ERASE = "from notes import models, moderation as m; m.erase([models.Report.objects.get(uid=%r).pk])"


def test_it_ends_equal_through_kills_restores_withdrawals_and_erasures(node, tmp_path):
    (folder := tmp_path / "copies").mkdir()
    file, auth, other = folder / "whole", node.register("a label"), node.register()

    def report(note, evidence):
        body = {"revision": note["revision"], "outcome": "flag", "evidence": evidence}
        return node.http.post(f"/notes/{note['id']}/reports", json=body, headers=other).json()

    notes = [node.post(auth, body, topic="t") for body in ("secret", "stays", "stays")]
    reports = [
        report(note, text) for note, text in zip(notes, ("secret", "secret", "stays"), strict=True)
    ]
    scoped = (f"{node.url}/changes?actor_id={reports[0]['actor_id']}", folder / "scoped")
    mirror(*scoped, once=True)
    node.run("backup", tmp_path / "backup")
    steps = [
        lambda: node.post(auth, "secret, and lost"),
        lambda: node.http.post(f"/notes/{notes[0]['id']}/withdraw", headers=auth),
        lambda: node.python(ERASE % reports[1]["id"]),
        lambda: mirror(*scoped, once=True),
        lambda: node.run("restore", tmp_path / "backup", "--no-input"),
    ]
    for step in steps:
        command = [*MANAGE, "mirror", f"{node.url}/changes?limit=2", file]
        with subprocess.Popen(command, env=clean_environment()) as process:
            try:
                step()
                eventually(lambda: rows(file) == board(node))
            finally:
                process.kill()
    assert len(rows(file)) == 4
    assert rows(scoped[1]) == {key: data for key, data in board(node).items() if key[0] == "report"}
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert (b"stays" in stored, b"secret" in stored, b"a label" in stored) == (True, False, False)


def event(id, change="created", text=""):
    return {"id": "evt", "record": {"type": "t", "id": str(id)}, "change": change, "data": text}


def page(*events, cursor="c", has_more=False):
    return 200, {"events": events, "next_cursor": cursor, "has_more": has_more}


def test_a_resync_that_is_cut_off_still_drops_what_is_gone(peer, tmp_path):
    file = tmp_path / "copy"
    peer.answers += [page(), page(event(1), event(2), event(3))]
    mirror(peer.url, file, once=True)
    peer.answers += [(410, {"next_cursor": "head"}), page(event(1), has_more=True), (403, {})]
    with pytest.raises(ClientError, match="403"):
        mirror(peer.url, file, once=True)
    assert len(rows(file)) == 3
    peer.answers += [page(event(3, "updated", "new"))]
    mirror(peer.url, file, once=True)
    assert rows(file) == {("t", "1"): "", ("t", "3"): "new"}
    assert [asked.get("cursor") for asked in peer.asked] == [
        None,
        "snapshot",
        "c",
        "snapshot",
        "c",
        "c",
    ]


def test_an_erased_event_is_a_deletion(peer, tmp_path):
    erased = {"id": "evt", "record": {"type": "t", "id": "1"}, "change": "deleted", "erased": True}
    peer.answers += [page(), page(event(1), event(2), has_more=True), page(erased, cursor="d")]
    mirror(peer.url, tmp_path / "copy", once=True)
    assert rows(tmp_path / "copy") == {("t", "2"): ""}


def test_a_page_that_cannot_be_stored_moves_nothing(peer, tmp_path):
    peer.answers += [page(), page(event(1), {"id": "bare"})]
    with pytest.raises(ClientError, match="has no record"):
        mirror(peer.url, tmp_path / "copy", once=True)
    assert not rows(tmp_path / "copy")


def test_deleted_text_leaves_the_file_however_its_pages_were_split_and_merged(peer, tmp_path):
    dice, doomed = random.Random(1), []
    peer.answers.append(page())
    for round in range(20):
        events = [event(id, "deleted") for id in doomed[::2]]
        del doomed[::2]
        for id in range(round * 200, round * 200 + 200):
            doomed += [id] * (is_doomed := dice.random() < 0.5)
            events.append(
                event(
                    id, text=("secret " if is_doomed else "stays ") * dice.choice([3, 30, 90, 900])
                )
            )
        peer.answers.append(page(*events, has_more=True))
    peer.answers.append(page(*[event(id, "deleted") for id in doomed]))
    mirror(peer.url, tmp_path / "copy", once=True)
    assert (tmp_path / "copy").read_bytes().count(b"secret") == 0


def test_a_file_that_is_not_this_feeds_mirror_is_refused_and_left_alone(peer, tmp_path):
    peer.answers += [page(), page(event(1))]
    mirror(f"{peer.url}/one", tmp_path / "mirror", once=True)
    (tmp_path / "text").write_text("Not a database, and long enough to have a header. " * 9)
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE records (a)")
    for name, cause in [("mirror", "mirrors"), ("text", "not a database"), ("other", "another")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ClientError, match=cause):
            mirror(f"{peer.url}/two", tmp_path / name, once=True)
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_header_file_as_people_save_it(tmp_path, encoding):
    (file := tmp_path / "headers").write_bytes(
        "\r\nAuthorization: Token a:b \r\n\r\n".encode(encoding)
    )
    given = {"header_file": [file], "header": ["X-Team:  one"]}
    assert headers_of(given) == {"authorization": "Token a:b", "x-team": "one"}


def test_a_bad_header_is_named_but_never_shown(peer, tmp_path):
    with pytest.raises(ClientError, match=r"^A --header is not NAME: VALUE\.$"):
        headers_of({"header_file": [], "header": ["secret"]})
    with pytest.raises(ClientError, match=r"^The header A must be printable ASCII, on one line\.$"):
        mirror(peer.url, tmp_path / "copy", headers={"A": "secret\r\nB: c"})


def test_the_manuals_search_index_stays_fresh(shared_node, tmp_path):
    def found():
        mirror(f"{shared_node.url}/changes", tmp_path / "board.db", once=True)
        return index.execute("SELECT id FROM search('quokka')").fetchall()

    mirror(f"{shared_node.url}/changes", tmp_path / "board.db", once=True)
    with closing(sqlite3.connect(tmp_path / "board.db")) as index:
        index.executescript(*code_blocks("site/reading.md", "sql"))
        note = shared_node.post(auth := shared_node.register(), "About a quokka.")
        index.executescript("UPDATE mirror SET cursor = ''")
        assert found() == [(note["id"],)]
        shared_node.http.post(f"/notes/{note['id']}/withdraw", headers=auth)
        assert found() == []
