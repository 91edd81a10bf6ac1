"""Real copies, restores and failovers."""

import shutil
import subprocess

import pytest

from changes.subscriptions.models import COPIED
from tests.support.programs import program
from tests.support.receiver import LOOPBACK
from tests.support.waiting import eventually

# So that only the database tells the nodes apart.
ALIKE = LOOPBACK | {"SECRET_KEY": "shared"}
QUICK = "from changes.recovery import identity; identity.LOOK_SECONDS = 0"
AS_RELEASED = """
from django.core.management import call_command
call_command("migrate", "changes_webhooks", "0001", verbosity=0)
"""


def load(original, copy):
    if url := copy.variables["DATABASE_URL"]:
        dump = [program("pg_dump"), "-Fc", original.variables["DATABASE_URL"]]
        content = subprocess.run(dump, check=True, capture_output=True).stdout
        subprocess.run([program("pg_restore"), "-d", url], input=content, check=True)
    else:
        copy.data.mkdir(exist_ok=True)
        original.sql(f"VACUUM INTO '{copy.sqlite_file}'")
    return copy


def states(node):
    return [it["state"] for it in node.webhook("list")["webhooks"]]


@pytest.fixture
def production(make_node, receiver):
    node = make_node(**ALIKE).patch(QUICK)
    node.receiver = receiver()
    node.webhook_id = node.webhook("add", "notes", node.receiver.url)["id"]
    return node


def sends(node, receiver):
    id = node.post(node.register())["id"]
    return eventually(lambda: id in [item.get("id") for item in receiver.items()], 30)


def test_a_copy_sends_nothing_until_it_is_resumed(production, make_node):
    assert sends(production.start(), production.receiver)
    eventually(lambda: production.sql("SELECT 1 FROM changes_webhook WHERE position > 0"))
    staging = load(production, make_node(empty=True, **ALIKE))
    production.stop()
    shutil.copytree(production.data / "witness", staging.data / "witness")
    staging.post(staging.patch(QUICK).start().register())

    eventually(lambda: f"Nothing is sent for {production.webhook_id}" in staging.log.read_text())
    [listed] = staging.webhook("list")["webhooks"]
    assert (listed["state"], listed["paused_because"]) == ("paused", COPIED)
    assert len(production.receiver.messages()) == 1
    assert staging.sql("SELECT count(*) FROM changes_takeback") == [(0,)]
    assert staging.webhook("resume", production.webhook_id)["state"] == "active"
    eventually(lambda: len(production.receiver.messages()) == 2)


def test_a_restore_into_a_new_database_goes_on_with_the_same_folder(production, make_node):
    assert sends(production.start(), production.receiver)
    production.stop()
    new = load(production, make_node(empty=True, **ALIKE))
    production.variables["DATABASE_URL"] = (
        new.variables["DATABASE_URL"] or f"sqlite:///{new.sqlite_file}"
    )
    assert states(production) == ["paused"]
    assert sends(production.start(), production.receiver)


def test_a_promoted_standby_goes_on_only_with_a_host_that_saw_it(make_node, server, receiver):
    node, it = make_node(server.url, **ALIKE).patch(QUICK).start(), receiver()
    node.webhook("add", "notes", it.url)
    assert sends(node, it)
    node.stop()
    assert states(other := make_node(server.url, **ALIKE)) == ["active"]
    server.copy(), server.become_standby(), server.promote()
    assert states(other) == ["paused"]
    assert sends(node.start(), it)


@pytest.mark.parametrize("is_released", [False, True])
def test_restore_pauses_nothing_at_home_and_everything_elsewhere(
    production, make_node, tmp_path, is_released
):
    if is_released:
        production.python(AS_RELEASED)
    production.run("backup", backup := tmp_path / "backup")
    for options in ([], ["--exact"]):
        production.run("restore", backup, "--no-input", *options)
        assert states(production) == ["active"]
    staging = make_node(**ALIKE)
    for _ in range(2):
        staging.run("restore", backup, "--no-input")
        assert states(staging) == ["paused"]


@pytest.mark.portable
def test_a_resumption_that_restore_keeps_does_not_start_a_copy(production, make_node, tmp_path):
    production.webhook("pause", production.webhook_id)
    production.run("backup", tmp_path / "backup")
    production.webhook("resume", production.webhook_id)
    staging = load(production, make_node(empty=True, **ALIKE))
    assert "the resumption" in staging.run("restore", tmp_path / "backup", "--no-input").stdout
    assert states(staging) == ["paused"]
