import io
import os
import pty
import subprocess

import pytest
from django.core.management import CommandError, call_command
from django.db.models import F

from changes.guard import untracked
from changes.models import Epoch, Event, Head, ScopeEntry
from changes.recovery import witness
from feedsite.directory.models import Binding
from feedsite.ops import demo
from notes.models import Note, Withdrawal
from tests.support.api import get, read_all, refused
from tests.support.node import MANAGE

pytestmark = pytest.mark.django_db(transaction=True)


def run(*arguments):
    call_command(*arguments, stdout=(out := io.StringIO()))
    return out.getvalue()


def test_rotate_epoch_asks_first_and_keeps_the_events(monkeypatch):
    demo.load()
    items, cursor = read_all()
    monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
    with pytest.raises(CommandError, match="Not confirmed"):
        run("rotate_epoch", "--reason", "drill")
    with pytest.raises(CommandError, match="reason must not be empty"):
        run("rotate_epoch", "--reason", " ", "--no-input")
    assert read_all()[1] == cursor

    assert Epoch.objects.count() == 1
    printed = run("rotate_epoch", "--reason", "drill", "--no-input")
    assert Epoch.objects.get(reason="drill").token in printed
    refused(get("/changes", since=cursor), 410, "cursor_expired")
    assert read_all()[0] == items


def test_a_rotation_is_remembered_with_no_server_running(settings, tmp_path):
    settings.CHANGES_STATE_DIR = tmp_path
    run("rotate_epoch", "--reason", "leak", "--no-input")
    Epoch.objects.latest().delete()
    witness.check()
    assert "restored" in Epoch.objects.latest().reason


def test_baseline_gives_the_original_times_revisions_and_scopes():
    def unnumbered(**scope):
        items = [item | {"sequence": 0} for item in read_all(**scope)[0]]
        return sorted(items, key=lambda item: (item["type"], item["id"]))

    demo.load()
    before = unnumbered(), unnumbered(topic="tls")
    Event.objects.all().delete()
    ScopeEntry.objects.all().delete()
    assert run("baseline") == "notes: appended 5 events.\n"
    assert run("baseline") == "notes: appended 0 events.\n"
    assert (unnumbered(), unnumbered(topic="tls")) == before
    run("baseline", "directory")
    assert len(read_all("/v1/changes")[0]) == 4
    assert "agree" in run("verify_feed")


DAMAGE = {
    "the head is at": lambda: Head.objects.update(position=F("position") + 11),
    "at or below the pruned": lambda: Head.objects.update(pruned=F("position")),
    "missing from a scope's index": lambda: ScopeEntry.objects.first().delete(),
    "belong to no event": lambda: ScopeEntry.objects.create(key="0" * 32, position=1),
    "has no event": lambda: Event.objects.filter(type="report").delete(),
    "have events but are gone": lambda: Withdrawal.objects.all()._raw_delete("default"),
    "notes.note note_": lambda: Note.objects.update(topic_key="0" * 32),
    "has events but is gone": lambda: Binding.objects.all()._raw_delete("default"),
    "differs from its latest event": lambda: Binding.objects.update(state="revoked"),
}


@pytest.mark.parametrize("finding", DAMAGE)
def test_verify_feed_finds_damage(finding):
    demo.load()
    run("prune")
    with untracked():
        DAMAGE[finding]()
    with pytest.raises(CommandError, match="Problems found"):
        call_command("verify_feed", stdout=(out := io.StringIO()))
    assert finding in out.getvalue()


def test_progress_is_shown_on_a_terminal_only(make_node):
    node = make_node(empty=True)
    assert "Run the migrate command" in node.run("verify_feed", check=False).stderr
    node.run("migrate")
    assert node.run("verify_feed").stderr == ""
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown:
        environment = node.environment() | {"TERM": "xterm"}
        subprocess.run([*MANAGE, "verify_feed"], env=environment, stderr=terminal, check=True)
        os.write(terminal, b".")
        assert b"Verifying" in shown.read(65536)
        os.close(terminal)
