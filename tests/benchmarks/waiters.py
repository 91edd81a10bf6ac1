"""Waking a crowd, beside two peers, and delivery to one reader while a crowd waits."""

import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.benchmarks.bench import say
from tests.benchmarks.crowd import Crowd
from tests.support.environment import ROOT, clean_environment
from tests.support.services import children, megabytes, running
from tests.support.waiting import eventually, free_port, in_thread

PEER = ["django-eventstream==5.3.4", "granian[uvloop]", "dj-database-url", "psycopg[binary]"]
MIGRATE = """
import tests.benchmarks.eventstream
from django.core.management import call_command
call_command("migrate", verbosity=0)
"""
EMPTY = "An empty program"
WAYS = {"wait": "wait=50", "stream": "stream=sse"}


def park(node, queries):
    def held():
        return node.log.read_text().count(" waiting ")

    wanted = held() + len(queries)
    crowd = Crowd(node.port, [f"/changes?since=now&{query}" for query in queries])
    eventually(lambda: time.sleep(0.2) or held() >= wanted)
    return crowd


@contextmanager
def roomy(bench, database, count):
    node = bench.node(database(), FEEDSITE_WAITERS_PER_PROCESS=count + 100)
    yield node.start()
    node.kill()


def wake_ours(bench, database, way, count):
    with roomy(bench, database, count) as node:
        write = partial(in_thread, node.post, node.register(), topic="crowd")
        with park(node, [f"topic=crowd&{WAYS[way]}"] * count) as crowd:
            return crowd.time_until_told(write), megabytes(*node.workers())


def wake_peer(programs, application, path, count, **variables):
    port, environment = free_port(), clean_environment(**variables)
    options = ["--interface", "asginl", "--http", "1", "--no-ws", "--backpressure", 2 * count + 100]
    options += ["--backlog", 4096, "--workers-kill-timeout", 2, "--no-log", "--port", port]
    command = [programs / "granian", *options, f"tests.benchmarks.{application}:application"]
    with (
        running(command, port, cwd=ROOT, env=environment, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as http,
        Crowd(port, [path] * count) as crowd,
    ):
        eventually(lambda: time.sleep(0.2) or http.get("/held").text == str(count), 300)
        return crowd.time_until_told(partial(in_thread, http.post, "/")), megabytes(
            *children(server.pid)
        )


def delivery(node, name, count, rounds):
    auth, deliveries, ordinary = node.register(), [], []
    # Streams, since long polls would run out meanwhile.
    with park(node, [f"topic=other-{n % 100}&stream=sse" for n in range(count)]) as others:
        for n in range(rounds):
            cursor = node.get("/changes", topic="mine", since="now").json()["next_cursor"]
            with Crowd(node.port, [f"/changes?topic=mine&since={cursor}&wait=50"]) as reader:
                # Varied, so that writes do not fall in step with the watcher.
                time.sleep(n % 25 / 1000)
                deliveries.append(reader.time_until_told(partial(post, node, auth), quiet=0))
            ordinary.append(node.get("/changes").elapsed.total_seconds())
        assert not others.told()
    say(f"{name}: write to delivery, {count:,} waiting", milliseconds(deliveries))
    say(f"{name}: an ordinary page meanwhile", milliseconds(ordinary))


def post(node, auth):
    in_thread(node.post, auth, topic="mine")


def milliseconds(samples):
    cuts = statistics.quantiles(samples, n=100, method="inclusive")
    return f"median {cuts[49] * 1000:.0f} ms, 99th percentile {cuts[98] * 1000:.0f} ms"


def against_eventstream(bench, count):
    """It keeps a thread and a database connection for each stream, so it gets a pooler."""
    programs, url = bench.environment("eventstream", *PEER), bench.database()
    environment = clean_environment(DATABASE_URL=url)
    subprocess.run([programs / "python", "-c", MIGRATE], cwd=ROOT, env=environment, check=True)
    results = {"Feedsite": wake_ours(bench, bench.database, "stream", count)}
    with bench.server.pooler() as pooled:
        url = urlsplit(pooled)._replace(path=urlsplit(url).path).geturl()
        results["django-eventstream"] = wake_peer(
            programs, "eventstream", "/stream/", count, DATABASE_URL=url
        )
    for name, (took, memory) in results.items():
        say(f"{name}: waking {count:,} by stream", f"{took:.2f} s, {memory:.0f} MB")
    seconds = {name: took for name, (took, _) in results.items()}
    bench.chart.add(f"Waking {count:,} streams: less is better", seconds, "{:.2f} s")


def run(bench):
    count, programs = bench.scaled(10_000), Path(sys.executable).parent
    databases = {"PostgreSQL": bench.database, "SQLite": lambda: None}
    for way in WAYS:
        cases = {name: partial(wake_ours, bench, it, way, count) for name, it in databases.items()}
        cases[EMPTY] = partial(wake_peer, programs, "empty", f"/{way}", count)
        rounds = [{name: case() for name, case in cases.items()} for _ in range(bench.scaled(3))]
        seconds = {name: statistics.median(it[name][0] for it in rounds) for name in cases}
        for name, took in seconds.items():
            memory = max(it[name][1] for it in rounds)
            result = f"{took:.2f} s, {took / seconds[EMPTY]:.1f} times, {memory:.0f} MB"
            say(f"{name}: waking {count:,} by {way}", result)
        shown = {"Feedsite": seconds["PostgreSQL"], EMPTY: seconds[EMPTY]}
        bench.chart.add(f"Waking {count:,} by {way}: less is better", shown, "{:.2f} s")
    against_eventstream(bench, count // 4)
    for name, database in databases.items():
        with roomy(bench, database, count) as node:
            delivery(node, name, count, bench.scaled(400))
