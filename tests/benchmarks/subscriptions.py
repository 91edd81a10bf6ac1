"""How soon a commit reaches a function, a batched webhook's rate, and what waiting costs."""

import os
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks import healing
from tests.benchmarks.bench import say
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

# The section `observing` measures the audit that follows a migrate.
SKIP_AUDIT = """
from changes.models import Audit
from changes.utils import sql
Audit.objects.update(is_requested=False, ended_at=sql.clock())
"""
FUNCTION = """# shop/feeds.py
import time

@orders.subscribe("timed")
def timed(events):
    now = time.time()
    with open("arrived", "a") as file:
        file.writelines(f"{event['data']['id']} {now}\\n" for event in events)
"""
WEBHOOKS = "INSTALLED_APPS += ['changes.webhooks']; CHANGES_WEBHOOK_NETWORKS = ['127.0.0.1']"
# At random moments, so that the writes fall in step with no poll.
WRITE = """
import json, random, time
from shop.models import Order
committed = {}
for _ in range(%d):
    time.sleep(random.uniform(0, %f))
    id = Order.objects.create(customer=1, %s).pk
    committed[id] = time.time()
print(json.dumps(committed))
"""
BATCH = 500


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def upkeep(project):
    project.python(SKIP_AUDIT)
    with project.upkeep() as process:
        time.sleep(4)
        yield process


def idle(bench, process):
    seconds, before = max(5, bench.scaled(12)), cpu_seconds(process)
    time.sleep(seconds)
    return f"{(cpu_seconds(process) - before) / seconds:.1%} of a core"


def latency(project, count, longest_gap, values=""):
    committed = project.python(WRITE % (count, longest_gap, values))

    def arrivals():
        file = project.folder / "arrived"
        found = dict(map(str.split, file.read_text().splitlines() if file.exists() else ()))
        return found if found.keys() >= committed.keys() else None

    arrived = eventually(arrivals)
    times = [(float(arrived[id]) - at) * 1000 for id, at in committed.items()]
    slow = statistics.quantiles(times, n=100, method="inclusive")[98]
    return f"median {statistics.median(times):.0f} ms, 99th percentile {slow:.0f} ms"


def rate(project, process, count):
    """Of the events that the project has already."""
    with Receiver() as receiver:
        options = ("--from", "start", "--batch", BATCH)
        project.run("webhook", "add", "orders", receiver.url, *options)
        eventually(lambda: receiver.taken)
        started, before, first = time.perf_counter(), cpu_seconds(process), len(receiver.taken)
        eventually(lambda: sum(len(it["data"]) for it in receiver.taken) >= count, 300)
        seconds, cpu = time.perf_counter() - started, cpu_seconds(process) - before
        sent = sum(len(it["data"]) for it in receiver.taken[first:])
    return f"{sent / seconds:,.0f} events/s, {cpu / max(sent, 1) * 1e6:.0f} µs of CPU each"


def run(bench):
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        project = healing.project(bench, database(), rows := max(20_000, bench.scaled(100_000)))
        with upkeep(project) as process:
            say(f"{name}: idle upkeep, no subscription", idle(bench, process))

        project.add([FUNCTION]).run("migrate")
        with upkeep(project) as process:
            say(f"{name}: idle upkeep, one function", idle(bench, process))
            for pace, gap, count in [("10", 0.2, 300), ("200", 0.01, 2000)]:
                times = latency(project, max(50, bench.scaled(count)), gap)
                say(f"{name}: commit to function, about {pace} a second", times)

        project.configure(WEBHOOKS)
        project.run("migrate")
        with upkeep(project) as process:
            say(f"{name}: a webhook with --batch {BATCH}", rate(project, process, rows))
