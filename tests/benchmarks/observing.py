"""What it costs to observe a function's reads, and to audit a large feed."""

import subprocess
import time

from tests.benchmarks import documents, healing
from tests.benchmarks.bench import say
from tests.benchmarks.subscriptions import cpu_seconds
from tests.support.services import megabytes

FEEDS = """
def declare(name, function):
    feed = Feed(name, snapshot=True, permission_classes=[AllowAny])
    feed.track(Order)(function)
    return feed

def counted(order, change):
    return Change(change, {"status": order.status, "lines": order.lines.filter(quantity=1).count()})

bare, querying = declare("bare", describe), declare("querying", counted)
"""
RATES = """
import json, statistics, time
from contextlib import nullcontext
from changes.log import numbering
from changes.pipeline import observation
from shop.feeds import bare, orders, querying
from shop.models import Order
listening = observation.listening
cases = [(orders, listening), (bare, listening), (querying, nullcontext), (querying, listening)]
rates = [[] for _ in cases]
for round in range(10):
    count = Order.objects.update(status=str(round))
    for n in (0, 1, 2 + round % 2):
        feed, observation.listening = cases[n]
        started = time.perf_counter()
        numbering.number_all(feed)
        rates[n].append(count / (time.perf_counter() - started))
print(json.dumps([statistics.median(it) for it in rates]))
"""
DELIVERY = """
import json, random, statistics, time
from django.test import Client
from shop.models import Order
order, delays, end = Order.objects.first(), [], time.monotonic() + %d
client = Client()
while time.monotonic() < end:
    cursor = client.get("/changes", {"cursor": "now"}).json()["next_cursor"]
    started = time.perf_counter()
    order.save()
    while not client.get("/changes", {"cursor": cursor}).json()["events"]:
        pass
    delays.append((time.perf_counter() - started) * 1000)
    time.sleep(random.uniform(0.05, 0.15))
print(json.dumps([statistics.median(delays), statistics.quantiles(delays, n=100)[98]]))
"""
COMPARED = """
from changes.log import audits
from shop.feeds import orders
status = audits.status_of(orders)
print((status.current or status.last).compared)
"""
WITHOUT_PAUSES = """
import json, time
from changes.log import audits
from shop.feeds import orders
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
audits.step(orders, 300)
first = peak()
while audits.step(orders, 300):
    pass
print(json.dumps([first, peak()]))
"""


def seconds_to_migrate(project):
    started = time.perf_counter()
    project.run("migrate")
    return time.perf_counter() - started


def observe(bench):
    made = documents.project(bench, bench.database(), bench.scaled(3000))
    made.append("shop/feeds.py", FEEDS)
    made.run("migrate")
    declared, bare, unobserved, observed = made.python(RATES)
    say(
        "Documents, with nothing declared",
        f"{bare:,.0f}/s, {bare / declared:.0%} of {declared:,.0f}",
    )
    share = f"{observed / unobserved:.0%} of {unobserved:,.0f} unobserved"
    say("A function that makes a query at each call", f"{observed:,.0f}/s, {share}")


def audit(bench):
    rows, seconds = bench.scaled(200_000), max(5, bench.scaled(30))
    few, many = (healing.project(bench, bench.database(), count) for count in (10, rows))
    times = " and ".join(f"{seconds_to_migrate(it):.1f}" for it in (few, many))
    say(f"migrate, with 10 and {rows:,} records", f"{times} s")

    command = [*many.command, "upkeep"]
    with subprocess.Popen(command, cwd=many.folder, env=many.environment) as upkeep:
        try:
            time.sleep(5)
            before = cpu_seconds(upkeep), many.python(COMPARED), time.monotonic()
            time.sleep(seconds / 2)
            after = cpu_seconds(upkeep), many.python(COMPARED), time.monotonic()
            usual, slow = many.python(DELIVERY % seconds)
            memory = megabytes(upkeep.pid)
        finally:
            upkeep.terminate()
    busy, compared, elapsed = (
        later - earlier for earlier, later in zip(before, after, strict=True)
    )
    result = f"{compared / elapsed:,.0f} records/s, {busy / elapsed:.0%} of a core, {memory:.0f} MB"
    say("upkeep during an audit", result)
    say("From a save to a reader meanwhile", f"{usual:.0f} and {slow:.0f} ms")
    first, last = many.python(WITHOUT_PAUSES)
    say("The rest of it, without pauses", f"{first:.0f} MB at the start, {last:.0f} MB at the end")


def run(bench):
    observe(bench)
    audit(bench)
