"""One restore after another, and what is done between them."""

import re

import pytest

from tests.faults.test_takebacks import do, quiet, snapshot  # noqa: F401
from tests.support.api import postgres_only

pytestmark = pytest.mark.portable

START = "from changes import upkeep; upkeep.prepare()\n"
SETUP = """
Account.objects.filter(pk=accounts.register("label")[0].pk).update(uid="a")
actions.publish(account("a"), body="secret")
active(verified("x.example"))
User.objects.create_superuser("admin", password="first")
"""
TAKE_BACK = """
actions.withdraw(Note.objects.get().uid, operator="moderator")
accounts.replace_key(account("a"))
bindings.set_bundle(binding("x"), bundle())
"""
STATE = """
print(json.dumps({
    "body": Note.objects.get().body,
    "key": account("a").key_hash,
    "bundle": Binding.objects.get().bundle_sha256,
}))
"""


@pytest.fixture
def node(quiet, tmp_path):  # noqa: F811
    """With a backup and a dump from before anything was taken back."""
    do(quiet, SETUP)
    quiet.run("backup", tmp_path / "first")
    quiet.put_back = snapshot(quiet, tmp_path / "dump")
    return quiet


def restore(node, file, *options):
    """The backup of what it replaced."""
    return re.search(
        "replaced is in (.+)", node.run("restore", file, "--no-input", *options).stdout
    )[1]


def test_an_exact_restore_gives_back_only_what_it_undid(node, tmp_path):
    good = do(node, TAKE_BACK + STATE)
    node.run("backup", tmp_path / "good")
    restore(node, tmp_path / "first")
    do(node, "accounts.replace_key(account('a'))")
    restore(node, tmp_path / "good", "--exact")
    restore(node, tmp_path / "first")
    assert do(node, STATE) == good


def test_what_an_undone_exact_restore_gave_back_is_taken_back_again(node, tmp_path):
    do(node, TAKE_BACK)
    restore(node, restore(node, tmp_path / "first", "--exact"))
    node.put_back()
    found = do(node, START + STATE)
    assert (found["body"], found["key"]) == ("", "")


def test_the_right_backup_after_a_wrong_dump_keeps_its_secrets(node, tmp_path):
    good = do(node, TAKE_BACK + STATE)
    node.run("backup", tmp_path / "good")
    node.put_back()
    restore(node, tmp_path / "good")
    assert do(node, STATE) == good


def test_an_import_brings_back_nothing_that_was_taken_back_from_lost_records(quiet, tmp_path):  # noqa: F811
    quiet.run("backup", tmp_path / "empty")
    publish = """
author = accounts.register("secret")[0]
for body in ("secret", "stays"):
    note = actions.publish(author, body=body)
actions.report(author, note.uid, revision=note.revision, outcome="flag", evidence="secret")
"""
    take_back = """
from notes import moderation
actions.withdraw(Note.objects.get(body="secret").uid, operator="moderator")
moderation.erase([Report.objects.get().pk]), accounts.erase_label(Account.objects.get())
"""
    do(quiet, publish)
    quiet.run("export", tmp_path / "export")
    do(quiet, take_back)
    restore(quiet, tmp_path / "empty")
    quiet.run("import", tmp_path / "export")
    exported = quiet.run("export", "-").stdout
    assert ("stays" in exported, "secret" in exported) == (True, False)
    quiet.run("verify_feed")


def test_commands_and_wsgi_notice_a_restore_before_they_read(node):
    do(node, TAKE_BACK)
    node.put_back()
    assert "secret" not in node.run("export", "-").stdout
    node.put_back()
    ask = """
import httpx
from feedsite.wsgi import application
client = httpx.Client(transport=httpx.WSGITransport(application))
print(client.get("http://127.0.0.1/notes/" + Note.objects.get().uid).status_code)
"""
    assert do(node, ask) == 410


LOGINS = """
from django.contrib.auth import authenticate
print(json.dumps([p for p in ("first", "second") if authenticate(username="admin", password=p)]))
"""


@pytest.mark.parametrize(
    ("change", "passwords"),
    [
        ("it = user('admin'); it.username = 'other'; it.save()", []),
        ("user('admin').delete(); User.objects.create_user('admin', None, 'second')", ["second"]),
    ],
)
def test_an_operators_old_password_does_not_return_with_the_name(node, tmp_path, change, passwords):
    do(node, change)
    restore(node, tmp_path / "first")
    assert do(node, LOGINS) == passwords


@postgres_only
def test_a_reversal_that_arrives_late_cancels_only_what_it_reversed(node, make_node):
    other = make_node(node.variables["DATABASE_URL"])
    disable, enable = (f"accounts.set_active(account('a'), {to})\n" for to in (False, True))
    do(node, disable)
    do(other, START + enable)
    node.put_back()
    do(node, START + enable + disable)
    do(other, START)
    do(node, START)
    node.put_back()
    assert do(node, START + "print(json.dumps(account('a').is_active))") is False


def test_a_claim_that_its_owner_proved_again_is_taken_back_only_with_its_successor(node, tmp_path):
    again = "new = verified('x.example', Organization.objects.get().pk)\n"
    state = "print(json.dumps(Binding.objects.get().state))"
    do(node, again)
    restore(node, tmp_path / "first")
    assert do(node, state) == "active"
    do(node, again + "revoke(new.pk)")
    node.put_back()
    assert do(node, START + "print(json.dumps(Claim.objects.get().state))") == "revoked"


def test_an_organizations_revoked_key_stays_revoked(node, tmp_path):
    [(id,)] = node.sql("SELECT id FROM directory_organization")
    assert node.directory("issue-key", id)["key"].startswith("orgkey_")
    node.run("backup", tmp_path / "keyed")
    node.directory("revoke-key", id)
    restore(node, tmp_path / "keyed")
    shown = node.directory("show", id)
    assert (shown["has_key"], shown["history"][-1]["by"]) == (False, "restore")
