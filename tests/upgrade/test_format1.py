"""What commit a959641 stored opens whole. `record.py` made the archives from that commit."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.api import ok, postgres_only, refused
from tests.support.environment import POSTGRES_URL
from tests.support.programs import program

KIND = "postgresql" if POSTGRES_URL else "sqlite"


def unpack(kind, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"format1-{kind}.tar.xz"), folder)
    return SimpleNamespace(folder=folder, **json.loads((folder / "facts.json").read_text()))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return unpack(KIND, tmp_path_factory.mktemp("format1"))


def load(dump, url, sqlite_file, *options):
    if url:
        command = [program("pg_restore"), "--single-transaction", "--no-owner", *options]
        subprocess.run([*command, "--dbname", url, dump], check=True)
    else:
        shutil.copyfile(dump, sqlite_file)


@pytest.fixture
def successor(make_node, old):
    return make_node(empty=True, FEEDSITE_URL=old.url, FEEDSITE_RETENTION_DAYS=36500)


@pytest.fixture
def released(successor, old):
    """A node with the released one's database and data folder, not yet migrated."""
    shutil.copytree(old.folder / "witness", successor.data / "witness")
    load(old.folder / "node", successor.variables["DATABASE_URL"], successor.sqlite_file)
    return successor


def is_whole(node, old):
    *items, last = node.items()[0]
    assert items == old.items
    assert ok(node.get(f"/notes/{last['id']}"))["body"] == "unnumbered"
    assert node.items(topic="dns")[0][-1] == last
    assert ok(node.get("/v1/changes"))["events"][-1]["subject"] == {"domain": "late.example"}
    [claim] = node.sql("SELECT id FROM directory_claim WHERE domain = 'example.com'")[0]
    told = [(it["change"], it["reason"]) for it in node.directory("show", claim)["history"]]
    assert told == [("requested", None), ("verified", "A demo record.")]
    node.post(old.auth)
    node.run("verify_feed")


def test_cursors_and_a_follower_go_on_with_no_new_epoch(released, old, tmp_path):
    released.run("backup", tmp_path / "before")
    released.start()
    for query, cursor in old.cursors.items():
        page = ok(released.get(query + cursor))
        assert len(page.get("items") or page["events"]) == 1

    state = tmp_path / "follower.json"
    state.write_text((old.folder / state.name).read_text().replace(old.url, released.url))
    followed = released.run("follow", f"{released.url}/changes", "--once", "--state", state)
    assert list(map(json.loads, followed.stdout.splitlines())) == released.items()[0][-1:]

    is_whole(released, old)
    cursor = ok(released.get("/v1/changes"))["next_cursor"]
    released.sql("UPDATE directory_binding SET state = 'suspended' WHERE trust_domain LIKE 'prod%'")
    [event] = ok(released.get("/v1/changes", cursor=cursor))["events"]
    assert event["event_type"] == "binding.suspended"
    released.stop()
    assert (released.epochs(), released.epoch()) == (1, old.epoch)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_backup_from_either_database_restores(make_node, tmp_path, kind):
    old = unpack(kind, tmp_path / "old")
    node = make_node(empty=True, FEEDSITE_URL=old.url, FEEDSITE_RETENTION_DAYS=36500)
    node.run("restore", old.folder / "backup", "--no-input")
    is_whole(node.start(), old)


def test_an_export_is_imported_and_exported_unchanged(successor, old):
    successor.run("import", file := old.folder / "export.jsonl")
    assert successor.run("export", "-").stdout == file.read_text()


@postgres_only
def test_a_released_dump_restores_over_an_upgraded_database(released, old):
    released.start().post(old.auth)
    _, cursor = released.items()
    released.stop()
    load(old.folder / "node", released.variables["DATABASE_URL"], None, "--clean")
    is_whole(released.start(), old)
    refused(released.get("/changes", since=cursor), 410, "cursor_expired")
    assert released.epochs() == 2


READ_ON = """
import json
from django.contrib.auth.models import User
from django.test import Client
from changes.models import Epoch
from shop.bulk import ship
from shop.models import Order
ship([2])
Order.objects.filter(pk=1).update(customer=2)
(client := Client()).force_login(User.objects.first())
pages = [client.get(f"{path}&cursor={cursor}").json() for path, cursor in %r.items()]
told = [[f"{e['event_type']} {e['data']['id']}" for e in page.get("events", [])] for page in pages]
print(json.dumps([Epoch.objects.count(), *told]))
"""
REWRITE = """
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    run_before = [("changes", "0002_outbox")]
    operations = [migrations.RunSQL("UPDATE shop_order SET status = 'old'")]
"""


@pytest.fixture
def released_project(project, old):
    project.add(old.blocks).run("makemigrations", "shop")
    load(old.folder / "project", project.database_url, project.folder / "db.sqlite3")
    return project


def test_the_released_manuals_project_keeps_working(released_project, old):
    released_project.run("migrate")
    assert released_project.python(READ_ON % old.order_cursors) == [
        1,
        ["order.created 3", "order.updated 2", "order.updated 1"],
        ["order.created 3", "order.deleted 1"],
    ]
    released_project.run("verify_feed")


def test_a_data_migration_in_the_upgrade_itself_tells_readers_to_resync(released_project, old):
    released_project.append("shop/migrations/0002_rewrite.py", REWRITE)
    released_project.run("migrate")
    assert released_project.python(READ_ON % old.order_cursors) == [2, [], []]
