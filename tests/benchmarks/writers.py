"""Sixteen writers at once, with upkeep and a waiting reader: their rate, and each write's delay."""

import statistics
import subprocess
import time
from datetime import datetime

import httpx

from tests.benchmarks import tracking
from tests.benchmarks.bench import say
from tests.support.services import running
from tests.support.waiting import free_port, in_thread

WRITERS = 16
ASGI = """# mysite/asgi.py
from changes.asgi import with_waiting
application = with_waiting(application)
"""
# Django advises a pool under ASGI, where each request would otherwise connect anew.
POOL = """
import os
if os.environ.get("POOL"):
    DATABASES["default"] |= {"CONN_MAX_AGE": 0, "OPTIONS": {"pool": True}}
"""
WRITER = """# shop/writing.py
import concurrent.futures, functools, time
from shop import models

def write(model, pause, end, pk):
    record, count = getattr(models, model)(pk, customer=pk, placed="2026-01-01T00:00Z"), 0
    while time.monotonic() < end:
        record.status = count = count + 1
        record.save()
        if pause:
            time.sleep(pause)
    return count

def rate(model, pool, pause, writers, seconds):
    each = functools.partial(write, model, pause, time.monotonic() + seconds)
    with getattr(concurrent.futures, f"{pool}PoolExecutor")(writers) as running:
        return sum(running.map(each, range(1, writers + 1))) / seconds
"""
WRITE = "from shop.writing import rate; print(rate({!r}, **{!r}))"
LOADS = {
    "processes, 30 ms between writes": {"pool": "Process", "pause": 0.03},
    "threads, flat out": {"pool": "Thread", "pause": 0},
    "processes, flat out": {"pool": "Process", "pause": 0},
}


def follow(http, cursor, writing):
    """Each event's delay in milliseconds, from the start of its statement."""
    delays = []
    while True:
        is_last = writing.done()
        page = http.get("/changes", params={"cursor": cursor, "wait": 1, "limit": 500}).json()
        now, cursor = time.time(), page["next_cursor"]
        times = (datetime.fromisoformat(event["at"]).timestamp() for event in page["events"])
        delays += [(now - at) * 1000 for at in times]
        if is_last and not page["has_more"]:
            return delays


def run(bench):
    project = tracking.project(bench, tracking.environment(bench), bench.database())
    project.add([ASGI, WRITER]).configure(POOL)
    port, options = free_port(), {"cwd": project.folder, "env": project.environment}
    server = [project.command[0], "-m", "uvicorn", "mysite.asgi:application", "--port", port]
    server += ["--log-level", "warning", "--lifespan", "off"]
    upkeep = bench.stack.enter_context(subprocess.Popen([*project.command, "upkeep"], **options))
    bench.stack.callback(upkeep.terminate)
    with (
        running(server, port, **options | {"env": project.environment | {"POOL": "on"}}),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        for name, load in LOADS.items():
            load = load | {"writers": WRITERS, "seconds": bench.scaled(15)}
            untracked = project.python(WRITE.format("Untracked", load))
            cursor = http.get("/changes", params={"cursor": "now"}).json()["next_cursor"]
            writing = in_thread(project.python, WRITE.format("Order", load))
            delays, rate = follow(http, cursor, writing), writing.result()
            assert len(delays) == round(rate * load["seconds"])
            # The first tenth is when the writers start, and connect.
            del delays[: len(delays) // 10]
            median, slow = statistics.median(delays), statistics.quantiles(delays, n=100)[98]
            rates = f"{rate:,.0f}/s, {rate / untracked:.0%} of {untracked:,.0f} untracked"
            say(f"{WRITERS} {name}", f"{rates}; delivery {median:.0f} and {slow:.0f} ms")
