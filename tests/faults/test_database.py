"""The server sets what it relies on in the database, or says why it cannot run."""

import signal
import sqlite3
import subprocess
from contextlib import nullcontext, suppress

import psycopg
import pytest
from django.db import connection, transaction

from notes.utils import checkpoints
from tests.support.api import ok, postgres_only, refused, sqlite_only
from tests.support.postgres import cluster
from tests.support.waiting import eventually, in_thread

SETTINGS = """
from django.db import transaction
from changes.utils.sql import run
from feedsite.ops.database import timeouts
timeouts.enable()
names = ("transaction_isolation", "synchronous_commit", "statement_timeout")
shown = ", ".join(f"current_setting('{name}')" for name in names)
print(*run(f"UPDATE changes_epoch SET reason = reason RETURNING {shown}")[0], sep="|")
with transaction.atomic():
    print(*run(f"SELECT {shown}")[0], sep="|")
"""


@postgres_only
@pytest.mark.parametrize("pooled", [False, True])
def test_writes_are_durable_and_read_committed_whatever_the_defaults(make_node, pooled):
    unfit = ["synchronous_commit=off", "default_transaction_isolation=serializable"]
    with (
        cluster(settings=[*unfit, "wal_writer_delay=10s"]) as server,
        server.pooler() if pooled else nullcontext(server.url) as url,
    ):
        node = make_node(url).start()
        assert node.python(SETTINGS).stdout == "read committed|on|4s\n" * 2
        # Nothing of ours is left on a connection that another client may get.
        assert {node.sql("SHOW statement_timeout")[0] for _ in range(9)} == {("0",)}
        auth = node.register()
        notes = [node.post(auth)["id"] for _ in range(10)]
        node.register()
        server.stop("immediate")
        server.start()
        eventually(lambda: node.get("/healthz").status_code == 200)
        assert [item["id"] for item in node.items()[0]] == notes
        assert (node.sql("SELECT count(*) FROM notes_account"), node.epochs()) == ([(2,)], 1)


def answers(node):
    with suppress(psycopg.OperationalError):
        return node.sql("SELECT 1")


@pytest.mark.parametrize("pooled", [False, True])
def test_a_standby_is_503_until_it_is_promoted(make_node, server, pooled):
    with server.pooler() if pooled else nullcontext(server.url) as url:
        node = make_node(url).start("--demo")
        auth, name = node.register(), {"trust_domain": "prod.example.com"}
        server.copy()
        [binding] = node.directory("find", "prod.example.com")["records"]
        node.directory("revoke", binding["id"])
        cursor = ok(node.get("/v1/changes"))["next_cursor"]

        server.become_standby()
        eventually(lambda: answers(node))
        for _ in range(3):
            for path, params in [("/v1/resolve", name), ("/v1/changes", {"cursor": cursor})]:
                refused(node.get(path, **params), 503, "unavailable")
            refused(node.get("/healthz"), 503, "unavailable")
            refused(node.http.post("/notes", json={"body": "x"}, headers=auth), 503, "unavailable")
        second = make_node(url)
        refusal = second.run("serve", "--port", second.port, check=False)
        assert (refusal.returncode, "Traceback" in refusal.stderr) == (1, False)
        assert "standby" in refusal.stderr or "read-only" in refusal.stderr

        server.promote()
        answer = eventually(lambda: (r := node.get("/v1/resolve", **name)).is_success and r)
        assert ok(answer)["bundle"] is None
        node.post(auth)


def test_restore_works_through_a_pooler_while_the_server_is_busy(make_node, server, tmp_path):
    with server.pooler() as url:
        node = make_node(url).start("--demo")
        auth, statuses, done = node.register(), set(), []
        node.run("backup", tmp_path / "backup")

        def keep_busy():
            while not done:
                statuses.add(node.http.post("/notes", json={"body": "x"}, headers=auth).status_code)
                statuses.add(node.get("/changes", limit=5).status_code)

        clients = [in_thread(keep_busy) for _ in range(3)]
        try:
            for _ in range(2):
                node.run("restore", tmp_path / "backup", "--no-input")
        finally:
            done.append(True)
        assert [client.result() for client in clients] == [None] * 3
        assert {200, 201} <= statuses <= {200, 201, 503}
        node.run("verify_feed")


HOLD_THE_HEADS = """
from django.db import transaction
from changes.recovery import epochs
with transaction.atomic():
    print(len(epochs.lock_heads()), flush=True)
    input()
"""


@postgres_only
def test_a_process_that_freezes_with_the_heads_loses_them(node):
    command = [*node.manage, "shell", "--no-imports", "--command", HOLD_THE_HEADS]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, env=node.environment(), **pipes) as holder:
        try:
            assert holder.stdout.readline() == b"2\n"
            holder.send_signal(signal.SIGSTOP)
            note = node.post(node.register())
            in_thread(node.run, "rotate_epoch", "--reason", "leak", "--no-input").result(40)
            assert [item["id"] for item in node.items()[0]] == [note["id"]]
        finally:
            holder.kill()


@postgres_only
def test_workers_fit_into_the_databases_connections(make_node):
    with cluster(settings=["max_connections=38"]) as server:
        node = make_node(server.url)
        refusal = node.run("serve", "--port", node.port, "--workers", 4, check=False)
        assert "needs 40 database connections" in refusal.stderr
        auth = node.start("--workers", 3).register()

        def everything():
            for _ in range(5):
                node.post(auth)
                for path in ("/changes", "/notes", "/healthz", "/changes?topic=quiet&wait=1"):
                    ok(node.get(path))

        for client in [in_thread(everything) for _ in range(20)]:
            client.result()
        assert "too many clients" not in node.log.read_text()


@postgres_only
@pytest.mark.django_db
def test_postgresql_keeps_no_samples_of_users_text(alice):
    for number in range(30):
        alice.report(alice.post(f"secret {number}", topic="secret"), evidence="secret")
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE notes_note, notes_report, notes_account")
        cursor.execute(
            "SELECT string_agg(pg_stats::text, '') FROM pg_stats WHERE tablename ~ '^note'"
        )
        [(samples,)] = cursor.fetchall()
    assert ("note_" in samples, "secret" in samples, "alice" in samples) == (True, False, False)


@sqlite_only
@pytest.mark.django_db(transaction=True)
def test_no_checkpoint_runs_while_a_commit_could(alice, monkeypatch):
    path, connect, could_write = connection.settings_dict["NAME"], sqlite3.connect, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            other = connect(path, timeout=0)
            try:
                could_write.append(bool(other.execute("BEGIN IMMEDIATE")))
            except sqlite3.OperationalError:
                could_write.append(False)
            other.close()

    def traced(*arguments, **options):
        (opened := connect(*arguments, **options)).set_trace_callback(try_to_write)
        return opened

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr("feedsite.ops.database.sqlite3.base.MEGABYTE", 1000)
    connection.close()
    for _ in range(20):
        alice.post("x" * 50_000)
    assert checkpoints.log_size(path) < 500_000
    with transaction.atomic():
        alice.post()
        assert not checkpoints.checkpoint(path)
    assert set(could_write) == {False}
    assert connection.cursor().execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
