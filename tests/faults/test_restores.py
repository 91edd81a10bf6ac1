"""No way of going back to an older database leaves a reader with a silent gap."""

import shutil
import time
from contextlib import ExitStack, closing

import pytest

from changes.log import cursors
from tests.support.api import ok, postgres_only, refused, sqlite_only
from tests.support.postgres import cluster
from tests.support.waiting import eventually

WRITE_BOTH_FEEDS = """
import secrets
from feedsite.directory.actions import claims, organizations
from notes import accounts, actions
author, org = accounts.register()[0], organizations.add("One").pk
for _ in range(%d):
    actions.publish(author, body="text")
    claims.verify(claims.claim(org, secrets.token_hex(4) + ".example").pk, operator_reason="test")
"""
FEEDS = {"/changes": "since", "/v1/changes": "cursor"}


def heads(node):
    return {path: ok(node.get(path, limit=500))["next_cursor"] for path in FEEDS}


def position(cursor):
    return cursors.decode(cursor)[0].position


def positions(node):
    return set(node.sql("SELECT feed, position, uid FROM changes_event"))


def witnessed(node):
    saved = "".join(path.read_text() for path in (node.data / "witness").glob("*.json"))
    return all(str(position(cursor)) in saved for cursor in heads(node).values())


def restart(node, meanwhile=lambda: None):
    node.stop()
    meanwhile()
    node.start("--workers", 4)


def replace_folder(source, target):
    shutil.rmtree(target)
    shutil.move(source, target)


# Each backs up, yields while readers advance, and then restores.


def restore_command(node, folder, server):
    node.run("backup", folder / "backup")
    yield
    node.run("restore", folder / "backup", "--no-input")


def replaced_file(node, folder, server):
    node.sql(f"VACUUM INTO '{folder}/copy'")
    yield
    restart(node, lambda: shutil.copyfile(folder / "copy", node.sqlite_file))


def rolled_back_folder(node, folder, server):
    restart(node, lambda: shutil.copytree(node.data, folder / "copy"))
    yield
    restart(node, lambda: replace_folder(folder / "copy", node.data))


def dump_into_same_cluster(node, folder, server):
    server.run("pg_dump", "--format=custom", "--file=dump", server.url)
    yield
    server.run("pg_restore", "--clean", "--single-transaction", "--dbname", server.url, "dump")


def dump_into_new_cluster(node, folder, server):
    server.run("pg_dump", "--format=custom", "--file=dump", server.url)
    yield
    with cluster() as new:
        new.run("pg_restore", "--single-transaction", "--dbname", new.url, server.folder / "dump")
        restart(node, lambda: node.variables.update(DATABASE_URL=new.url))
        yield


def copied_files(node, folder, server):
    server.run(
        "pg_basebackup", "--dbname", server.url, "-D", "copy", "--checkpoint=fast", "--no-sync"
    )
    yield
    server.stop()
    replace_folder(server.folder / "copy", server.data)
    server.start()


@pytest.mark.parametrize("hours_ahead", [0, 1])
@pytest.mark.parametrize(
    "method",
    [
        restore_command,
        pytest.param(replaced_file, marks=sqlite_only),
        pytest.param(rolled_back_folder, marks=sqlite_only),
        pytest.param(dump_into_same_cluster, marks=postgres_only),
        pytest.param(dump_into_new_cluster, marks=postgres_only),
        pytest.param(copied_files, marks=postgres_only),
    ],
)
def test_a_reader_of_a_lost_history_gets_410(make_node, tmp_path, method, hours_ahead):
    with ExitStack() as stack:
        own_server = method in (dump_into_same_cluster, dump_into_new_cluster, copied_files)
        server = stack.enter_context(cluster()) if own_server else None
        node = make_node(server.url if server else "").start("--workers", 4)
        node.sql(
            f"UPDATE changes_head SET reserved = {int((time.time() + 3600 * hours_ahead) * 1e6)}"
        )
        node.python(WRITE_BOTH_FEEDS % 2)
        heads(node)
        next(steps := stack.enter_context(closing(method(node, tmp_path, server))))
        backed_up = positions(node)
        node.python(WRITE_BOTH_FEEDS % 5)
        readers, lost = heads(node), positions(node) - backed_up
        eventually(lambda: witnessed(node))

        next(steps, None)
        epochs = 1 if method is rolled_back_folder else 2
        eventually(lambda: node.epochs() >= epochs)
        if method is rolled_back_folder and hours_ahead:
            # The lost history may have leapt a minute further, which would take 10,000 writes.
            node.python(WRITE_BOTH_FEEDS % 20)
            node.sql(f"UPDATE changes_head SET reserved = {max(map(position, readers.values()))}")
        node.python(WRITE_BOTH_FEEDS % 20)
        assert all(position(heads(node)[path]) > position(readers[path]) for path in FEEDS)

        for path, param in FEEDS.items():
            refused(node.get(path, **{param: readers[path]}), 410, "cursor_expired")
        assert backed_up <= positions(node)
        assert not {row[:2] for row in lost} & {row[:2] for row in positions(node)}
        node.stop()
        assert node.epochs() == epochs


def test_restarts_forged_cursors_and_a_second_database_never_rotate(make_node, tmp_path):
    node = make_node().start("--demo", "--workers", 4)
    readers = heads(node)
    epoch, head, *_ = cursors.decode(readers["/v1/changes"])[0]
    for forged in (cursors.Cursor(epoch, head + 10**9), cursors.Cursor(epoch, head - 1)):
        refused(node.get("/v1/changes", cursor=cursors.encode(forged)), 410, "cursor_expired")
    node.stop()

    second = make_node(FEEDSITE_DATA_DIR=node.data)
    second.variables["DATABASE_URL"] = second.variables["DATABASE_URL"] or f"sqlite:///{tmp_path}/2"
    second.start("--demo").kill()
    second.start().stop()

    assert heads(node.start("--workers", 4)) == readers
    assert (
        second.python("from changes.models import *; print(Epoch.objects.count())").stdout == "1\n"
    )


def test_a_change_of_environment_rotates_once(make_node):
    node = make_node().start()
    node.stop()
    node.variables["FEEDSITE_ENVIRONMENT"] = "test"
    node.start("--workers", 4).stop()
    assert node.start().epochs() == 2
