import re
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from tests.support.api import ok, refused
from tests.support.environment import POSTGRES_URL
from tests.support.waiting import eventually, in_thread


def test_a_backup_taken_under_load_restores_whole_into_either_database(make_node, tmp_path):
    source = make_node().start("--demo")
    auth, posted, done = source.register(), [], threading.Event()

    def write():
        while not done.is_set() and len(posted) < 2000:
            posted.append(source.post(auth, "é\t\\N\r\n🙂", topic="load", context={"n": 2**70}))

    writers = [in_thread(write) for _ in range(3)]
    acknowledged = eventually(lambda: len(posted) > 20 and posted[:20])
    source.run("backup", file := tmp_path / "backup")
    done.set()
    assert [writer.result() for writer in writers] == [None] * 3
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    for database_url in [None, ""] if POSTGRES_URL else [None]:
        target = make_node(database_url, FEEDSITE_URL=source.url)
        target.run("restore", file, "--no-input")
        target.start().run("verify_feed")
        restored, original = (
            [item["id"] for item in node.items(limit=500)[0]] for node in (target, source)
        )
        # Each writer's last commit may have overlapped the backup's start.
        assert restored[:-3] == original[: len(restored) - 3]
        for path in [f"/notes/{note['id']}" for note in acknowledged]:
            assert ok(target.get(path)) == ok(source.get(path))
        assert ok(target.get("/v1/changes"))["events"] == ok(source.get("/v1/changes"))["events"]
        assert ok(target.get("/.well-known/jwks.json")) != ok(source.get("/.well-known/jwks.json"))
        target.post(auth)
        assert target.log_in(source.password)


@pytest.mark.portable
def test_restore_asks_first_and_keeps_what_it_replaces(node, tmp_path):
    node.run("backup", file := tmp_path / "backup")
    note = node.post(node.register())
    assert node.run("restore", file, check=False).returncode == 1
    ok(node.get(note["url"]))

    kept = re.search("replaced is in (.+)", node.run("restore", file, input="yes\n").stdout)[1]
    refused(node.get(note["url"]), 404, "not_found")
    node.run("restore", kept, "--no-input")
    ok(node.get(note["url"]))


INTERRUPTED_RESTORE = """
from django.core.management import call_command
from changes.recovery import epochs
epochs.rotate = lambda **_: exit("interrupted")
call_command("restore", %r, "--no-input")
"""


def test_an_interrupted_restore_leaves_the_node_as_it_was(node, tmp_path):
    node.post(auth := node.register())
    node.run("backup", file := tmp_path / "backup")
    node.post(auth)
    before = node.items()
    assert node.python(INTERRUPTED_RESTORE % str(file), check=False).stderr == "interrupted\n"
    assert node.items() == before
    node.post(auth)


def test_a_backup_from_before_a_migration_is_brought_forward(make_node, tmp_path):
    node = make_node(empty=True)
    node.run("migrate", "changes")
    node.run("migrate", "notes")
    node.python(
        "from notes import accounts, actions; actions.publish(accounts.register()[0], body='old')"
    )
    node.run("backup", tmp_path / "backup")
    later = make_node(empty=True)
    later.run("restore", tmp_path / "backup", "--no-input")
    assert [note["body"] for note in ok(later.start().get("/notes"))["items"]] == ["old"]
    assert later.log_in(later.password)


@pytest.fixture(scope="module")
def backup(shared_node, tmp_path_factory):
    shared_node.run("backup", file := tmp_path_factory.mktemp("backup") / "good")
    return file.read_bytes()


def edited(statement):
    def edit(data):
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
            database.deserialize(data)
            database.execute(statement)
            return database.serialize()

    return edit


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: data[:-100], "damaged or cut short"),
        (lambda data: data[:40960] + bytes(8192) + data[49152:], "damaged or cut short"),
        (edited("DELETE FROM notes_account"), "refers to one that is missing"),
        (lambda data: b'{"type": "note"}\n', "not made by the backup command"),
        (edited("PRAGMA application_id = 0"), "not made by the backup command"),
        (edited("UPDATE django_migrations SET name = '9999' WHERE app = 'notes'"), "later release"),
    ],
)
@pytest.mark.portable
def test_a_bad_file_is_refused_with_the_live_data_untouched(
    shared_node, backup, tmp_path, spoil, cause
):
    before = shared_node.items()
    (tmp_path / "bad").write_bytes(spoil(backup))
    done = shared_node.run("restore", tmp_path / "bad", "--no-input", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr
    assert shared_node.items() == before


def test_the_live_database_is_never_the_target(make_node):
    node = make_node(database_url=None)
    node.run("migrate")
    assert "live database" in node.run("backup", node.sqlite_file, check=False).stderr


COUNT_SQLITE_STEPS = """
from pathlib import Path
from django.db import transaction
from django.db.backends.signals import connection_created
from feedsite.ops.backups.actions import back_up
from notes import accounts, actions
author, ticks = accounts.register()[0], []
with transaction.atomic():
    for _ in range(%d):
        actions.publish(author, body="x")
def count(connection, **kwargs):
    connection.connection.set_progress_handler(lambda: ticks.append(1), 1000)
connection_created.connect(count)
back_up(Path(%r), lambda rows: None)
print(len(ticks))
"""


@pytest.mark.portable
def test_the_work_of_a_backup_grows_no_faster_than_the_data(make_node, tmp_path):
    node, file = make_node(), str(tmp_path / "backup")
    once, fourfold = (int(node.python(COUNT_SQLITE_STEPS % (n, file)).stdout) for n in (200, 600))
    assert once < fourfold < 5 * once
