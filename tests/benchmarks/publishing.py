"""`publish` with fields and with a serializer, and pages for a reader with several scopes."""

from tests.benchmarks import documents, updates
from tests.benchmarks.bench import say

START = """# shop/feeds.py
from rest_framework import serializers
from rest_framework.permissions import AllowAny
from changes.feeds import Feed
from shop.models import Order
"""
FIELDS = ["customer", "status", "total", "placed", "note"]
SCOPED = (
    'orders = Feed("orders", snapshot=True, scopes=["customer"], permission_classes=[AllowAny])'
)
PLAIN = 'orders = Feed("orders", snapshot=True, permission_classes=[AllowAny])'
WITH_FIELDS = f"{START}{PLAIN}\norders.publish(Order, {FIELDS})"
WITH_SCOPE = f"{START}{SCOPED}\norders.publish(Order, {FIELDS}, scopes={{'customer': 'customer'}})"
WITH_SERIALIZER = f"""{START}{PLAIN}
class OrderSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Order, {["id", *FIELDS]}
orders.publish(Order, serializer=OrderSerializer)
"""
DOCUMENTS = f"""{START}{PLAIN}
spent = [0.0]
orders.publish(Order, ["status", "agent__name", "lines__product", "lines__quantity", "tags__name"])
"""
SERIALIZE = """
import time
from shop.feeds import Order, OrderSerializer
records, times = list(Order.objects.all()), []
for _ in range(3):
    started = time.perf_counter()
    OrderSerializer(records, many=True).data
    times.append(time.perf_counter() - started)
print(sorted(times)[1])
"""
PAGES = """
import json, statistics, time
from django.test import Client
client, found = Client(), {}
for round in range(300):
    for count in (1, 20):
        started = time.perf_counter()
        page = client.get("/changes", {"customer": [round + 7 * n for n in range(count)]})
        found.setdefault(count, []).append((time.perf_counter() - started) * 1000)
        assert len(page.json()["events"]) == 100 or %d < 100_000
print(json.dumps([statistics.median(it) for it in found.values()]))
"""


def run(bench):
    rows = bench.scaled(100_000)
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:

        def measure(case, feed, name=name, database=database):
            project = updates.project(bench, database(), feed, rows)
            return project, updates.measure(project, f"{name}, {case}", rows, bench.rounds(name))

        _, with_fields = measure("fields", WITH_FIELDS)
        project, _ = measure("fields and a scope", WITH_SCOPE)
        one, twenty = project.python(PAGES % rows)
        result = f"{twenty:.2f} ms: {twenty / one:.2f} times the {one:.2f} ms of one scope"
        say(f"{name}: a page of 100 from 20 scopes", result)
        project, served = measure("a serializer", WITH_SERIALIZER)
        own = project.python(SERIALIZE)
        say(
            "  the serializer alone",
            f"{own:.1f} s: {served / (with_fields + own):.2f} times the sum",
        )

        count = bench.scaled(10_000)
        function, fields = (
            documents.project(bench, database(), count, feed).python(documents.UPDATE % count)[0]
            for feed in (documents.FEED, DOCUMENTS)
        )
        result = f"{fields:,.0f}/s: {fields / function:.1f} times a function's {function:,.0f}/s"
        say(f"{name}: documents with fields", result)
