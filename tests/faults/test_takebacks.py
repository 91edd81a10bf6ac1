"""What was taken back outlives every kind of restore."""

import json
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import refused
from tests.support.programs import program
from tests.support.waiting import eventually

PRELUDE = """
import json
from django.contrib.auth.models import User
from feedsite.directory.actions import bindings, claims
from feedsite.directory.actions.revoking import revoke
from feedsite.directory.models import *
from notes import accounts, actions, moderation
from notes.models import *
from tests.directory.making import active, bundle, verified
account = lambda uid: Account.objects.get(uid=uid)
user = lambda name: User.objects.get(username=name)
claim = lambda name: Claim.objects.get(domain=f"{name}.example").pk
binding = lambda name: Binding.objects.get(trust_domain=f"{name}.example").pk
"""
BEFORE = """
for name in ("named", "disabled", "rekeyed", "forgiven"):
    Account.objects.filter(pk=accounts.register(name)[0].pk).update(uid=name)
for body in ("withdrawn", "reported"):
    note = actions.publish(account("named"), body=body)
actions.report(account("named"), note.uid, revision=note.revision, outcome="flag", evidence="rude")
for name in ("revoked", "suspended", "rebundled", "resumed", "unclaimed", "lapsed"):
    active(verified(f"{name}.example"))
for name in ("changed", "left", "deleted"):
    User.objects.create(username=name, password="old", is_staff=True)
"""
TAKE_BACK = """
actions.withdraw(Note.objects.get(body="withdrawn").uid, operator="moderator")
moderation.erase([Report.objects.get().pk])
accounts.erase_label(account("named"))
for name, is_active in [("disabled", False), ("forgiven", False), ("forgiven", True)]:
    accounts.set_active(account(name), is_active)
accounts.replace_key(account("rekeyed"))
revoke(binding("revoked")), revoke(claim("unclaimed")), claims.end_claim(claim("lapsed"), "lapsed")
bindings.suspend(binding("suspended")), bindings.activate(bindings.suspend(binding("resumed")).pk)
bindings.set_bundle(binding("rebundled"), bundle())
(changed := user("changed")).set_password("new"), changed.save()
left = user("left")
left.is_active, left.is_staff = False, False
left.save()
user("deleted").delete()
"""
STATE = """
User.objects.filter(password__startswith="!").update(password="!")
by_name = lambda model, *fields: {name: rest for name, *rest in model.objects.values_list(*fields)}
print(json.dumps({
    "text": [*Note.objects.order_by("pk").values_list("body"), Report.objects.get().evidence],
    "accounts": by_name(Account, "uid", "label", "is_active", "key_hash"),
    "claims": by_name(Claim, "domain", "state"),
    "bindings": by_name(Binding, "trust_domain", "state", "bundle_sha256"),
    "users": by_name(User, "username", "is_active", "is_staff", "password"),
}))
"""
REBUNDLED = "print(json.dumps(binding('rebundled')))"


def do(node, code):
    return json.loads(node.python(PRELUDE + code).stdout or "null")


@pytest.fixture
def quiet(make_node):
    """A node with no server running."""
    node = make_node()
    node.sql("DELETE FROM auth_user")
    return node


def test_restore_carries_everything_over_unless_it_is_to_be_exact(quiet, tmp_path):
    node, before = quiet, do(quiet, BEFORE + STATE)
    node.run("backup", file := tmp_path / "backup")
    after = do(node, TAKE_BACK + STATE)
    after["users"]["deleted"] = [False, True, "!"]

    assert node.run("restore", file, check=False).stdout.count("This keeps the ") == 17
    printed = node.run("restore", file, input="yes\n").stdout
    assert "This keeps the change of the key of rekeyed." in printed
    assert do(node, STATE) == after
    assert node.sql("SELECT operator FROM notes_withdrawal") == [("moderator",)]
    assert [item["type"] for item in node.start().items()[0]][-1] == "withdrawal"
    assert "binding.revoked" in node.get("/v1/changes").text
    node.run("verify_feed")

    printed = node.run("restore", file, "--exact", "--no-input").stdout
    assert "This undoes the change of the key of rekeyed." in printed
    node.stop()
    assert do(node, "from changes import upkeep; upkeep.prepare()" + STATE) == before
    assert node.epochs() == 2

    # The newer database's keys are the ones to keep.
    node.run("restore", re.search("replaced is in (.+)", printed)[1], "--no-input")
    assert do(node, STATE) == after


def snapshot(node, file, *options):
    """A function that puts the database back as it is now, by other means."""
    if not (url := node.variables["DATABASE_URL"]):
        node.sql(f"VACUUM INTO '{file}'")
        return lambda: shutil.copyfile(file, node.sqlite_file)
    subprocess.run([program("pg_dump"), "-Fc", "-f", file, url], check=True)
    command = [program("pg_restore"), "--clean", *options, "--dbname", url, file]
    return lambda: subprocess.run(command, check=True)


def test_a_host_that_notices_a_restore_carries_over_what_it_recorded(quiet, tmp_path):
    node = quiet
    do(node, BEFORE)
    put_back = snapshot(node, tmp_path / "copy")
    before, expected = do(node, STATE), do(node, TAKE_BACK + STATE)
    journal = "".join(file.read_text() for file in (node.data / "witness").glob("*.takebacks"))
    assert "rekeyed" in journal
    assert expected["accounts"]["rekeyed"][2] not in journal

    expected["accounts"]["rekeyed"][2] = ""
    old_bundle = before["bindings"]["rebundled.example"][1]
    expected["bindings"]["rebundled.example"] = ["suspended", old_bundle]
    expected["users"] |= {"deleted": [False, True, "!"], "changed": [True, True, "!"]}
    for _ in range(2):
        put_back()
        found = do(node, "from changes import upkeep; upkeep.prepare()" + STATE)
        assert (found, node.epochs()) == (expected, 2)
    node.run("verify_feed")
    refusal = node.run("directory", "activate", do(node, REBUNDLED), check=False).stderr
    assert "Set its bundle first" in refusal
    do(node, "bindings.activate(bindings.set_bundle(binding('rebundled'), bundle()).pk)")


def test_a_restore_into_an_empty_database_uses_the_data_folder(quiet, make_node, tmp_path):
    do(quiet, BEFORE)
    quiet.run("backup", tmp_path / "backup")
    do(quiet, TAKE_BACK)
    fresh = make_node(FEEDSITE_DATA_DIR=quiet.data)
    quiet.sqlite_file.unlink(missing_ok=True)
    fresh.run("restore", tmp_path / "backup", "--no-input")
    assert do(fresh, STATE)["text"] == [[""], ["reported"], ""]


def test_another_host_carries_it_over_and_a_dump_is_not_served_half_loaded(
    make_node, server, tmp_path
):
    gone, other = make_node(server.url).start(), make_node(server.url).start()
    note = gone.post(auth := gone.register(), "secret", topic="t")
    snapshot(gone, tmp_path / "dump")
    gone.http.post(f"/notes/{note['id']}/withdraw", headers=auth).raise_for_status()
    gone.stop()
    eventually(lambda: any((other.data / "witness").glob("*.takebacks")))

    server.run("psql", server.url, "-c", "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    refused(other.get("/changes"), 503, "unavailable")
    load = [program("pg_restore"), "--dbname", server.url, tmp_path / "dump"]
    subprocess.run([*load, "--section=pre-data", "--section=data"], check=True)
    eventually(lambda: other.get(f"/notes/{note['id']}").status_code == 503)
    for path in ("/changes", "/healthz"):
        refused(other.get(path), 503, "unavailable", "being restored")
    subprocess.run([*load, "--section=post-data"], check=True)

    answers = eventually(lambda: {other.get(f"/notes/{note['id']}").status_code} - {503})
    assert answers == {410}
    assert [item["type"] for item in other.items(topic="t")[0]] == ["note", "withdrawal"]
    assert other.epochs() == 2


@pytest.mark.parametrize("options", [["--single-transaction"], []])
def test_no_read_shows_what_a_dump_brings_back_under_a_running_server(
    make_node, server, tmp_path, options
):
    node = make_node(server.url).start()
    note = node.post(auth := node.register(), "secret")
    put_back = snapshot(node, tmp_path / "dump", *options)
    node.http.post(f"/notes/{note['id']}/withdraw", headers=auth).raise_for_status()
    seen, is_over = set(), threading.Event()

    def read():
        while not is_over.is_set():
            seen.add(node.get(f"/notes/{note['id']}").status_code)

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for _ in range(3):
                put_back()
                eventually(lambda: node.get(f"/notes/{note['id']}").status_code == 410)
        finally:
            is_over.set()
    assert [reader.result() for reader in readers] == [None, None]
    assert seen <= {410, 503}


def test_a_take_back_that_commits_late_is_still_copied(make_node, server):
    node = make_node(server.url).start()
    insert = "INSERT INTO changes_takeback VALUES (DEFAULT, '%s', '', '', '')"

    def journal():
        return "".join(file.read_text() for file in (node.data / "witness").glob("*.takebacks"))

    with node.connect() as slow:
        slow.execute(insert % "slow")
        node.sql(insert % "quick")
        eventually(lambda: "quick" in journal())
        slow.commit()
    assert eventually(lambda: "slow" in journal())


@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_a_restore_that_is_cut_off_leaves_no_copy(quiet, tmp_path, name):
    quiet.run("backup", tmp_path / "backup")
    pipes = dict.fromkeys(["stdin", "stderr"], subprocess.PIPE)
    command = [*quiet.manage, "restore", tmp_path / "backup"]
    with subprocess.Popen(command, env=quiet.environment(), **pipes) as restore:
        restore.stderr.read(1)
        quiet.python("from feedsite.ops.backups.archive import sweep; sweep()")
        assert list(quiet.data.glob(".restoring*/backup"))
        restore.send_signal(getattr(signal, name))
        restore.wait()
    if name == "SIGKILL":
        quiet.start()
    assert not list(quiet.data.glob("*restoring*"))
