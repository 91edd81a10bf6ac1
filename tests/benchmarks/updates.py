"""From an `update()` of every row to a reader, beside a bare update, read and JSON dump."""

from statistics import median

from tests.benchmarks.bench import say
from tests.benchmarks.healing import SETTINGS
from tests.benchmarks.tracking import URLS
from tests.support.project import Project

MODELS = """# shop/models.py
from django.db import models

class Base(models.Model):
    customer = models.IntegerField()
    status = models.CharField(max_length=20)
    total = models.DecimalField(max_digits=9, decimal_places=2)
    placed = models.DateTimeField()
    note = models.TextField()
    class Meta:
        abstract = True

class Order(Base): pass
class Untracked(Base): pass
"""
FEED = """# shop/feeds.py
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed
from shop.models import Order

orders = Feed("orders", permission_classes=[AllowAny], {options})

@orders.track(Order)
def describe(order, change):
    data = {{"id": order.pk, "customer": order.customer, "status": order.status,
            "total": order.total, "placed": order.placed, "note": order.note}}
    return Change(f"order.{{change}}", data, {scopes})
"""
# The feed's options, and those of each Change.
FEEDS = {
    "a plain feed": {"options": "", "scopes": ""},
    "a snapshot and a scope": {
        "options": "snapshot=True, scopes=['customer']",
        "scopes": "scopes={'customer': [order.customer]}",
    },
}
# A record is about 250 bytes of JSON.
FILL = """
from django.db import connection
for table in ("shop_order", "shop_untracked"):
    connection.cursor().execute(
        f"INSERT INTO {table} (customer, status, total, placed, note)"
        " WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)"
        " SELECT i - i / 1000 * 1000, 'new', i / 4.0, CURRENT_TIMESTAMP, 'Parcel ' || i || '%s'"
        " FROM n"
    )
"""
ROUND = """
import json, time
from django.core.serializers.json import DjangoJSONEncoder
from django.db import connection
from django.test import Client
from shop.models import Order, Untracked

def settle():
    if connection.vendor == "postgresql":
        connection.cursor().execute("VACUUM ANALYZE")
        connection.cursor().execute("CHECKPOINT")
    return time.perf_counter()

client, status, served = Client(), "sent %d", 0
page = client.get("/changes", {"cursor": "now"}).json() | {"has_more": True}
started = settle()
count = Order.objects.update(status=status)
written = time.perf_counter() - started
while page["has_more"]:
    page = client.get("/changes", {"cursor": page["next_cursor"], "limit": 500}).json()
    served += sum(event["data"]["status"] == status for event in page["events"])
ours = time.perf_counter() - started
assert served == count
memory = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024

started = settle()
Untracked.objects.update(status=status)
json.dumps(list(Untracked.objects.values()), cls=DjangoJSONEncoder)
print(json.dumps([written, ours, time.perf_counter() - started, memory]))
"""
EVENT_TABLES = ("changes_event", "changes_scopeentry")
ALL_TABLES = (*EVENT_TABLES, "changes_description", "changes_snapshotentry")
STORAGE = """
import json, orjson
from django.db import connection
from changes.models import Event
sizes = {{
    "postgresql": "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relname IN %s",
    "sqlite": "SELECT sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) WHERE tbl_name IN %s",
}}
cursor = connection.cursor()
cursor.execute(sizes[connection.vendor] % "{}")
record = orjson.dumps(orjson.loads(Event.objects.last().payload)["data"])
print(json.dumps([int(cursor.fetchone()[0]) / Event.objects.count(), len(record)]))
"""


def project(bench, url, feed, rows):
    made = Project(bench.folder / f"project{next(bench.numbers)}", url)
    made.add([MODELS, SETTINGS]).run("makemigrations", "shop")
    made.run("migrate")
    made.python(FILL % (rows, " by the door" * 10))
    made.add([feed, URLS]).run("migrate")
    return made


def measure(project, name, rows, rounds):
    per_record, _ = project.python(STORAGE.format(ALL_TABLES))
    results = [project.python(ROUND % n) for n in range(rounds)]
    written, ours, bare, memory = map(median, zip(*results, strict=True))
    say(
        f"{name}: {rows:,} rows",
        f"written in {written:.1f} s, served in {ours:.1f} s: {rows / ours:,.0f}/s,"
        f" {ours / bare:.1f} times the bare {bare:.2f} s, {memory:.0f} MB",
    )
    per_event, size = project.python(STORAGE.format(EVENT_TABLES))
    sizes = f"{per_event:.0f} bytes an event, {per_record:.0f} for a new record"
    say("  storage", f"{sizes} of {size}")
    return ours


def run(bench):
    rows = bench.scaled(100_000)

    def timed(name, url, feed, rows, rounds):
        made = project(bench, url, FEED.format(**FEEDS[feed]), rows)
        return measure(made, f"{name}, {feed}", rows, rounds)

    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        plain, _ = (timed(name, database(), feed, rows, bench.rounds(name)) for feed in FEEDS)
        if name == "PostgreSQL":
            large = timed(name, database(), "a plain feed", 3 * rows, 1)
            say(f"{name}: three times the rows", f"{large / plain:.1f} times as long")
