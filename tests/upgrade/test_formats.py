"""What each release stored opens whole. `record.py` made the archives.

Format 1 is from commit a959641, format 2 from 19d6892, and format 3 from 5da3015.
"""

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


def only(format):
    return pytest.mark.parametrize("format", [format])


def unpack(format, kind, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"{format}-{kind}.tar.xz"), folder)
    return SimpleNamespace(folder=folder, **json.loads((folder / "facts.json").read_text()))


@pytest.fixture(params=["format1", "format2", "format3"])
def format(request):
    return request.param


@pytest.fixture
def old(format, tmp_path_factory):
    return unpack(format, KIND, tmp_path_factory.mktemp(format))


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
def test_a_backup_from_either_database_restores(make_node, tmp_path, format, kind):
    old = unpack(format, kind, tmp_path / "old")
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


@only("format1")
def test_the_released_manuals_project_keeps_working(released_project, old):
    released_project.run("migrate")
    assert released_project.python(READ_ON % old.order_cursors) == [
        1,
        ["order.created 3", "order.updated 2", "order.updated 1"],
        ["order.created 3", "order.deleted 1"],
    ]
    released_project.run("verify_feed")


@only("format1")
def test_a_data_migration_in_the_upgrade_itself_tells_readers_to_resync(released_project, old):
    released_project.append("shop/migrations/0002_rewrite.py", REWRITE)
    released_project.run("migrate")
    assert released_project.python(READ_ON % old.order_cursors) == [2, [], []]


READ_STATUSES = """
import json
from django.contrib.auth.models import User
from django.test import Client
from changes.models import Epoch
from shop.models import Order
Order.objects.update(status="upgraded")
(client := Client()).force_login(User.objects.first())
pages = [client.get(f"{path}&cursor={cursor}").json() for path, cursor in %r.items()]
told = [["{change} {data[id]} {data[status]}".format(**e) for e in it["events"]] for it in pages]
print(json.dumps([Epoch.objects.count(), *told]))
"""
# Old triggers go on writing between the engine's migration and the end of `migrate`.
MEANWHILE = """
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial"), ("changes", "0006_commit_order")]
    operations = [migrations.RunSQL("UPDATE shop_order SET status = 'migrated'")]
"""
NO_REPAIR = "from changes.log import rewrites; rewrites.repair = None"


@only("format2")
def test_an_outbox_with_every_kind_of_row_upgrades_with_nothing_lost(released_project, old):
    released_project.append("shop/migrations/0002_meanwhile.py", MEANWHILE)
    released_project.append("shop/feeds.py", NO_REPAIR)
    released_project.run("migrate")
    cursors = {path.replace("limit=9", "limit=99"): it for path, it in old.order_cursors.items()}
    first, gone = (
        ["created 3 new", "updated 3 paid"],
        ["updated 1 announced", "deleted 1 announced"],
    )
    later = ["deleted 2 new", "updated 3 migrated", "updated 3 upgraded"]
    assert released_project.python(READ_STATUSES % cursors) == [
        1,
        [*first, "updated 3 moved", *gone, *later],
        [*first, "deleted 3 paid", *gone],
    ]
    released_project.run("verify_feed")


STORED = """
import json
from django.db import connection
queries = [
    "SELECT feed, row_id, digest, deletion, place, payload FROM changes_description",
    "SELECT id, ticket, new_image FROM changes_outbox",
    "SELECT id, error, timeouts, given_up_through FROM changes_heldrecord",
]
cursor = connection.cursor()
print(json.dumps([(cursor.execute(f"{it} ORDER BY 1, 2"), cursor.fetchall())[1] for it in queries]))
"""
STATES = """
import json
from changes.models import Description, HeldRecord, OutboxRow
rows = Description.objects.exclude(state=0, tombstone_state=0).order_by("feed", "row_id")
held = HeldRecord.objects.filter(feed="plain").order_by("row_id")
print(json.dumps([
    [f"{it.feed} {it.row_id} {it.get_state_display()} {it.get_tombstone_state_display()}" for it in rows],
    [f"{it.row_id} {it.get_cause_display()} {OutboxRow.objects.filter(held_by=it.pk).count()}" for it in held],
]))
"""
ONLY_MIGRATIONS = """
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from changes.install import before_migrate
before_migrate("default", plan=True)
MigrationExecutor(connection).migrate([("changes", "%s")])
"""
TOLD = """
import json
from changes.log import cursors, reading
from changes.models import Epoch
from changes.testing import events
from shop.feeds import copied
def told(feed):
    found = {}
    for it in events(feed):
        found.setdefault(it["data"].get("id", 0), []).append(f"{it['event_type']} {it['data'].get('status')}")
    return {id: all[1:] or all for id, all in found.items() if id not in (0, 2, 9, 10)}
both = [told("plain"), told("copied")]
page = reading.read(copied, cursors.SNAPSHOT, limit=99)
data = [json.loads(payload)["data"] for _, payload in page.events]
print(json.dumps([Epoch.objects.count(), *both, sorted([it["id"], it["status"]] for it in data)]))
"""


@only("format3")
def test_each_stored_state_gets_its_name_and_can_be_spelt_again(released_project):
    before = released_project.python(STORED)
    released_project.python(ONLY_MIGRATIONS % "0011_named_states")
    assert released_project.python(STATES) == [
        [
            *("copied 10 Lost Known", "copied 11 Unannounced Known", "copied 3 Unannounced Known"),
            *("copied 6 Failed Known", "copied 7 Described Failed", "copied 8 Forgotten Erased"),
            *("copied 9 Restored Erased", "plain 6 Failed Known", "plain 7 Described Failed"),
            "plain 8 Forgotten Erased",
        ],
        ["11 Raised 1", "3 Raised 1", "4 Raised 2", "5 Slow 1"],
    ]
    released_project.python(ONLY_MIGRATIONS % "0010_smaller_indexes")
    assert released_project.python(STORED) == before


@only("format3")
def test_an_outbox_held_records_and_descriptions_upgrade_with_nothing_lost(released_project):
    # They would show that a dump was loaded, which causes a repair of its own.
    released_project.python("from changes.models import Fingerprint as F; F.objects.all().delete()")
    released_project.append("shop/feeds.py", NO_REPAIR)
    released_project.run("migrate")
    same = {"1": ["updated waiting"], "4": ["updated bad"] * 2, "5": ["updated slow"]}
    same |= {"6": ["updated stateless"], "11": ["created bad"]}
    assert released_project.python(TOLD) == [
        1,
        same | {"3": ["updated bad"], "7": ["updated undeletable", "deleted undeletable"]},
        same | {"3": ["deleted new", "created bad"], "7": ["updated undeletable"]},
        [
            *([1, "waiting"], [2, "new"], [3, "bad"], [4, "bad"], [5, "slow"]),
            *([6, "stateless"], [10, "new"], [11, "bad"]),
        ],
    ]
