"""What held records, a check for drift and a large repair cost a feed."""

import sys

from tests.benchmarks import tracking
from tests.benchmarks.bench import say
from tests.support.project import Project
from tests.support.waiting import in_thread

MODELS = """# shop/models.py
from django.db import models

class Order(models.Model):
    customer = models.IntegerField()
    status = models.CharField(max_length=20, default="new")
    total = models.DecimalField(max_digits=9, decimal_places=2, default=5)
    placed = models.DateTimeField(auto_now_add=True)
"""
FILL = """
from django.db import connection
connection.cursor().execute(
    "INSERT INTO shop_order (customer, status, total, placed)"
    " WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)"
    " SELECT i - i / 1000 * 1000, 'new', 5, CURRENT_TIMESTAMP FROM n"
)
"""
FEED = """# shop/feeds.py
import os
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed
from shop.models import Order

orders = Feed("orders", scopes=["customer"], snapshot=True, permission_classes=[AllowAny])
version = os.environ.get("VERSION", "1")

@orders.track(Order, version=version)
def describe(order, change):
    assert order.status != "bad"
    data = {"id": order.pk, "status": order.status, "total": order.total, "version": version}
    return Change(f"order.{change}", data, scopes={"customer": [order.customer]})
"""
SETTINGS = """# mysite/settings.py
DEBUG = False
INSTALLED_APPS += ["changes"]
DATABASES["default"]["CONN_MAX_AGE"] = None
CHANGES_STATE_DIR = BASE_DIR / "feed-state"
# On SQLite only:
DATABASES["default"]["OPTIONS"] = {
    "transaction_mode": "IMMEDIATE",
    "timeout": 30,
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
}
"""
HELD = """
import json, logging, statistics, time
from changes.log import numbering, reading
from changes.models import HeldRecord
from shop.feeds import orders
from shop.models import Order
logging.disable()
rates = {0: [], 1000: []}
for round in range(%d):
    for held in rates:
        Order.objects.filter(pk__lte=1000).update(status="bad" if held else "good")
        numbering.number_all(orders)
        assert HeldRecord.objects.count() == held
        count = Order.objects.filter(pk__gt=1000).update(status=f"{round} {held}")
        started = time.perf_counter()
        while reading.catch_up(orders).backlog:
            pass
        rates[held].append(count / (time.perf_counter() - started))
print(json.dumps([statistics.median(it) for it in rates.values()]))
"""
CHECK = """
import statistics, timeit
from changes.install import table_check
print(statistics.median(timeit.repeat(table_check.check_tables, number=1, repeat=50)) * 1000)
"""
REPAIR = """
import json, logging, time
from changes.log import rewrites
logging.disable()
started = time.perf_counter()
rewrites.repair_noted()
memory = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
print(json.dumps([time.perf_counter() - started, memory]))
"""
TAKE_OVER = "from changes.log import due_work; from shop.feeds import *; due_work.run(orders)"
MEANWHILE = """
import json, logging, statistics, time, timeit
from django.test import Client
from changes.models import Rewrite
from shop.models import Order
logging.disable()
client, order, writes, reads = Client(), Order.objects.first(), [], []
def read():
    assert client.get("/changes", {"cursor": "snapshot"}).status_code == 200
while Rewrite.objects.exists():
    writes.append(timeit.timeit(order.save, number=1) * 1000)
    reads.append(timeit.timeit(read, number=1) * 1000)
    time.sleep(0.05)
print(json.dumps([[statistics.quantiles(it, n=100)[98], max(it)] for it in (writes, reads)]))
"""


def project(bench, url, rows):
    made = Project(bench.folder / f"project{next(bench.numbers)}", url, sys.executable)
    made.add([MODELS, SETTINGS]).run("makemigrations", "shop")
    made.run("migrate")
    made.python(FILL % rows)
    made.add([FEED, tracking.URLS]).run("migrate")
    return made


def run(bench):
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        small = project(bench, database(), 1000 + bench.scaled(30_000))
        free, held = small.python(HELD % bench.scaled(5))
        say(f"{name}: 1,000 held records", f"{held:,.0f}/s, {held / free:.0%} of {free:,.0f}")

        large = project(bench, database(), rows := bench.scaled(100_000))
        times = " and ".join(f"{it.python(CHECK):.1f}" for it in (small, large))
        say(f"{name}: a check for drift, few and {rows:,} rows", f"{times} ms")

        large.environment["VERSION"] = "2"
        large.run("shell", "--command", TAKE_OVER)
        meanwhile = in_thread(large.python, MEANWHILE)
        seconds, memory = large.python(REPAIR)
        say(f"{name}: a repair of {rows:,} records", f"{seconds:.0f} s, {memory:.0f} MB")
        for what, (slow, worst) in zip(("a save", "a page"), meanwhile.result(), strict=True):
            say(f"{name}: {what} meanwhile", f"99th percentile {slow:.0f} ms, worst {worst:.0f} ms")
