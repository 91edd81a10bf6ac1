"""Records made of a parent, ten children and three tags, and one row that is part of them all."""

import sys

from tests.benchmarks import healing, tracking
from tests.benchmarks.bench import say
from tests.support.project import Project
from tests.support.waiting import in_thread

MODELS = """# shop/models.py
from django.db import models
from taggit.managers import TaggableManager

class Agent(models.Model):
    name = models.CharField(max_length=50)
    last_login = models.DateTimeField(null=True)

class Order(models.Model):
    agent = models.ForeignKey(Agent, models.CASCADE)
    status = models.CharField(max_length=20, default="new")
    tags = TaggableManager()

class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.CharField(max_length=50)
    quantity = models.IntegerField()
"""
FEED = """# shop/feeds.py
import time
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed
from shop.models import Order

orders = Feed("orders", snapshot=True, permission_classes=[AllowAny])
spent = [0.0]

@orders.track(Order, related=["agent", "lines", "tags"], fields=["agent__name"],
              prefetch_related=["lines", "tags"])
def describe(order, change):
    started = time.perf_counter()
    data = {
        "id": order.pk,
        "status": order.status,
        "agent": order.agent.name,
        "lines": [{"product": it.product, "quantity": it.quantity} for it in order.lines.all()],
        "tags": [tag.name for tag in order.tags.all()],
    }
    spent[0] += time.perf_counter() - started
    return Change(f"order.{change}", data)
"""
FILL = """
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from taggit.models import Tag, TaggedItem
from shop.models import Agent, Line, Order
busy, idle = Agent.objects.create(name="busy"), Agent.objects.create(name="idle")
tags = [Tag.objects.create(name=f"tag {n}") for n in range(50)]
kind = ContentType.objects.get_for_model(Order)
for start in range(0, (count := %d), 1000):
    orders = Order.objects.bulk_create(Order(agent=busy) for _ in range(min(1000, count - start)))
    Line.objects.bulk_create(
        Line(order=it, product=f"product {n}", quantity=n) for it in orders for n in range(10))
    TaggedItem.objects.bulk_create(
        TaggedItem(content_type=kind, object_id=it.pk, tag=tags[(it.pk + n) %% 50])
        for it in orders for n in range(3))
Order.objects.create(agent=idle)
connection.cursor().execute("ANALYZE")
"""
UPDATE = """
import json, time
from changes.log import numbering
from shop.feeds import orders, spent
from shop.models import Order
rounds = []
for round in range(3):
    count, spent[0] = Order.objects.filter(pk__lte=%d).update(status=str(round)), 0
    started = time.perf_counter()
    numbering.number_all(orders)
    seconds = time.perf_counter() - started
    rounds.append([count / seconds, spent[0] / seconds])
print(json.dumps(sorted(rounds)[1]))
"""
RENAME = """
from changes.models import OutboxRow
from shop.models import Agent
Agent.objects.filter(name="busy").update(name="renamed")
print(OutboxRow.objects.count())
"""
WORK_OFF = """
import json, time
from changes import upkeep
from changes.models import OutboxRow
started = time.perf_counter()
while OutboxRow.objects.filter(link__gt="").exists():
    upkeep.number_backlogs()
memory = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
print(json.dumps([time.perf_counter() - started, memory]))
"""
MEANWHILE = """
import json, statistics, time
from changes.models import Event, OutboxRow
from shop.models import Order
order, delays = Order.objects.last(), []
events = Event.objects.filter(record_id=str(order.pk))
while len(delays) < 2 or OutboxRow.objects.filter(link__gt="").exists():
    before, started = events.count(), time.perf_counter()
    order.save()
    while events.count() == before and OutboxRow.objects.filter(link__gt="").exists():
        time.sleep(0.02)
    delays.append((time.perf_counter() - started) * 1000)
    time.sleep(0.1)
print(json.dumps([statistics.median(delays), max(delays)]))
"""


def project(bench, url, rows, feed=FEED):
    made = Project(bench.folder / f"project{next(bench.numbers)}", url, sys.executable)
    made.configure("INSTALLED_APPS += ['taggit']")
    made.add([MODELS, healing.SETTINGS]).run("makemigrations", "shop")
    made.run("migrate")
    made.python(FILL % rows)
    made.add([feed, tracking.URLS]).run("migrate")
    return made


def run(bench):
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        made = project(bench, database(), rows := bench.scaled(30_000))
        rate, share = made.python(UPDATE % bench.scaled(10_000))
        say(f"{name}: documents", f"{rate:,.0f}/s, {share:.0%} of the time in the function")

        written = made.python(RENAME)
        meanwhile = in_thread(made.python, MEANWHILE)
        seconds, memory = made.python(WORK_OFF)
        result = f"{written} in the outbox, {seconds:.0f} s, {memory:.0f} MB"
        say(f"{name}: one row that is part of {rows:,}", result)
        usual, worst = meanwhile.result()
        say(f"{name}: from another save to its event", f"{usual:.0f} ms, worst {worst:.0f} ms")
