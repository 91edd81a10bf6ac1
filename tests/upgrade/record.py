"""Records what a release stores: `python -m tests.upgrade.record CHECKOUT format2`.

CHECKOUT is a clone at that release, after `make test`.
"""

import json
import re
import secrets
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.databases import new_database
from tests.support.node import Node
from tests.support.postgres import cluster
from tests.support.programs import program
from tests.support.project import Project

# Each release's names. Its last writes are left unnumbered, as if their writer had died.
IMPORTS = {
    "format1": """
from changes import numbering
from feedsite.directory import claims
from feedsite.directory.claims import add_organization
""",
    "format2": """
from changes.log import numbering
from feedsite.directory.actions import claims
from feedsite.directory.actions.organizations import add as add_organization
""",
}
IMPORTS["format3"] = IMPORTS["format2"]
DIES_BEFORE_NUMBERING = "numbering.try_number = lambda feed: None\n"
LAST_NODE_WRITES = """
from notes import accounts, actions
actions.publish(accounts.register()[0], body="unnumbered", topic="dns")
org = add_organization("Late").pk
claims.verify(claims.claim(org, "late.example").pk, operator_reason="A record.")
"""
FIRST_ORDERS = """
import json
from django.contrib.auth.models import User
from django.test import Client
from shop.models import Order
for name in ("first", "second"):
    Order.objects.create(customer=User.objects.create_superuser(name))
(client := Client()).force_login(User.objects.first())
paths = ("/orders/changes?limit=9", "/orders/changes?customer=1")
print(json.dumps({path: client.get(path).json()["next_cursor"] for path in paths}))
"""
LAST_ORDERS = {
    "format1": """
from changes import numbering
numbering.try_number = lambda feed: None
from shop.models import Order
Order.objects.create(customer_id=1)
""",
    # Every kind of outbox row: described by a signal, with images alone, and announced.
    "format2": """
from changes.log import numbering
numbering.try_number = lambda feed: None
from django.db import connection, transaction
from changes.guard import untracked
from changes.tracking import announce
from shop.models import Order
Order.objects.create(customer_id=1)
Order.objects.filter(pk=3).update(status="paid")
Order.objects.filter(pk=3).update(status="moved", customer=2)
with transaction.atomic(), untracked():
    Order.objects.filter(pk=1).update(status="announced")
    announce(list(Order.objects.filter(pk=1)), "updated")
Order.objects.get(pk=1).delete()
connection.cursor().execute("DELETE FROM shop_order WHERE id = 2")
""",
    # Every state of a held record and of a latest description, and then a backlog.
    "format3": """
import time
from changes.log import attending, numbering
from changes.models import Description, HeldRecord
from shop.feeds import FAULTS, copied, plain
from shop.models import Order

def write(pk, *statuses):
    for status in statuses:
        Order(pk, customer_id=1, status=status).save()
    numbering.number_all(copied), numbering.number_all(plain)

for pk in range(3, 11):
    write(pk, "new")
FAULTS |= {("bad", change): lambda: 1 / 0 for change in ("created", "updated", "deleted")}
FAULTS |= {("stateless", "created"): lambda: 1 / 0, ("undeletable", "deleted"): lambda: 1 / 0}
FAULTS["slow", "updated"] = lambda: time.sleep(3)
write(3, "bad")
HeldRecord.objects.filter(feed="copied").update(since=0, retry_at=1)
attending.attend(copied)
write(4, "bad", "bad"), write(11, "bad"), write(5, "slow"), write(6, "stateless")
write(7, "undeletable"), write(8, "hidden"), write(9, "hidden")
copied.forget(Order, 8), plain.forget(Order, 8), copied.forget(Order, 9)
Description.objects.filter(feed="copied", row_id="9").update(digest="restored")
Description.objects.filter(feed="copied", row_id="10").update(digest="lost")
Order.objects.filter(pk=1).update(status="waiting")
Order.objects.filter(pk=7).delete()
""",
}
PICKY_FEEDS = """# shop/feeds.py
FAULTS = {}
copied = Feed("copied", scopes=["customer"], snapshot=True, permission_classes=[IsAuthenticated])
plain = Feed("plain", scopes=["customer"], permission_classes=[IsAuthenticated])

@copied.track(Order)
@plain.track(Order)
def picky(order, change):
    FAULTS.get((order.status, change), int)()
    audience = "private" if order.status == "hidden" else "public"
    data = {"id": order.pk, "status": order.status}
    return Change(change, data, scopes={"customer": [order.customer_id]}, audience=audience)
"""
# The tests must pass for longer than the page's 30 days.
KEPT_LONG = "orders.retention = timedelta(days=36500)"
READERS = {"/changes": "since", "/changes?topic=dns": "since", "/v1/changes": "cursor"}


def dump(url, sqlite_file, target):
    if url:
        subprocess.run([program("pg_dump"), "-Fc", "--no-owner", "-f", target, url], check=True)
    else:
        shutil.copyfile(sqlite_file, target)


def record_node(checkout, name, url, work, out):
    node = Node(work / "node", url, FEEDSITE_RETENTION_DAYS=36500)
    node.manage = [checkout / ".venv/bin/python", checkout / "manage.py"]
    node.start("--demo")
    try:
        auth = node.register()
        node.run("follow", f"{node.url}/changes", "--once", "--state", out / "follower.json")
        facts = {"url": node.url, "auth": auth, "items": node.items()[0], "epoch": node.epoch()}
        facts["cursors"] = {
            f"{path}{'&' if '?' in path else '?'}{param}=": node.get(path).json()["next_cursor"]
            for path, param in READERS.items()
        }
        node.stop()
    finally:
        node.kill()
    node.python(IMPORTS[name] + DIES_BEFORE_NUMBERING + LAST_NODE_WRITES)
    # In format 1 on PostgreSQL, this stopped the feed for good.
    long = secrets.token_hex(3000)
    node.sql(
        f"UPDATE changes_event SET subject = '{long}' WHERE position IS NULL AND feed = 'notes'"
    )
    node.run("backup", out / "backup")
    node.run("export", out / "export.jsonl")
    dump(url, node.sqlite_file, out / "node")
    shutil.copytree(node.data / "witness", out / "witness")
    return facts


def record_project(checkout, name, url, work, out):
    page = next((checkout / "docs").rglob("own-models.md")).read_text()
    blocks = re.findall(r"^```python\n(# .*?)^```", page, re.MULTILINE | re.DOTALL)
    blocks.append(f"# shop/feeds.py\n{KEPT_LONG}")
    blocks += [PICKY_FEEDS] if name == "format3" else []
    project = Project(work / "project", url, checkout / ".venv/bin/python", checkout).add(blocks)
    project.run("makemigrations", "shop")
    project.run("migrate")
    cursors = project.python(FIRST_ORDERS)
    project.python(LAST_ORDERS[name])
    dump(url, project.folder / "db.sqlite3", out / "project")
    return {"blocks": blocks, "order_cursors": cursors}


def record(checkout, name, server_url, target):
    with tempfile.TemporaryDirectory() as folder:
        work, out = Path(folder), Path(folder, "out")
        out.mkdir()
        facts = {}
        for part in (record_node, record_project):
            with new_database(server_url) as url:
                facts |= part(checkout, name, url, work, out)
        (out / "facts.json").write_text(json.dumps(facts, indent=1))
        with tarfile.open(target, "w:xz") as archive:
            archive.add(out, ".", filter=without_owner)


def without_owner(member):
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    checkout, name = Path(sys.argv[1]).resolve(), sys.argv[2]
    with cluster() as server:
        for kind, url in [("sqlite", None), ("postgresql", server.url)]:
            record(checkout, name, url, Path(__file__).with_name(f"{name}-{kind}.tar.xz"))
