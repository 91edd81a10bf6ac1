"""Waking a crowd, beside two peers, and delivery to one reader while a crowd waits."""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import httpx

from tests.benchmarks.bench import megabytes, say
from tests.benchmarks.crowd import Crowd
from tests.support.environment import ROOT, clean_environment
from tests.support.services import children, running
from tests.support.waiting import eventually, free_port, in_thread

PEER = ["django-eventstream==5.3.4", "granian[uvloop]", "dj-database-url", "psycopg[binary,pool]"]
WAYS = {"wait": "wait=50", "stream": "stream=sse"}


def park(node, queries):
    def held():
        return node.log.read_text().count(" waiting ")

    wanted = held() + len(queries)
    crowd = Crowd(node.port, [f"/changes?since=now&{query}" for query in queries])
    eventually(lambda: time.sleep(0.2) or held() >= wanted, 120)
    return crowd


def wake_ours(node, way, count):
    write = partial(in_thread, node.post, node.register(), topic="crowd")
    with park(node, [f"topic=crowd&{WAYS[way]}"] * count) as crowd:
        return crowd.time_until_told(write), megabytes(*node.workers())


def wake_peer(programs, application, path, count, **variables):
    port, environment = free_port(), clean_environment(**variables)
    options = ["--interface", "asginl", "--http", "1", "--no-ws", "--backpressure", 2 * count + 100]
    options += ["--backlog", 4096, "--workers-kill-timeout", 2, "--no-log", "--port", port]
    command = [programs / "granian", *options, f"tests.benchmarks.{application}:application"]
    with (
        running(command, port, cwd=ROOT, env=environment) as server,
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


def run(bench):
    count, programs = bench.scaled(10_000), Path(sys.executable).parent
    nodes = {
        name: bench.node(url, FEEDSITE_WAITERS_PER_PROCESS=count + 100).start()
        for name, url in [("PostgreSQL", bench.database()), ("SQLite", None)]
    }
    for way in WAYS:
        cases = {name: partial(wake_ours, node, way, count) for name, node in nodes.items()}
        cases["An empty program"] = partial(wake_peer, programs, "empty", f"/{way}", count)
        rounds = [{name: case() for name, case in cases.items()} for _ in range(bench.scaled(3))]
        seconds = {name: statistics.median(it[name][0] for it in rounds) for name in cases}
        for name, took in seconds.items():
            ratio, memory = took / seconds["An empty program"], max(it[name][1] for it in rounds)
            say(
                f"{name}: waking {count:,} by {way}",
                f"{took:.2f} s, {ratio:.1f} times, {memory:.0f} MB",
            )
        shown = {"Feedsite": seconds["PostgreSQL"], "An empty program": seconds["An empty program"]}
        bench.chart.add(f"Waking {count:,} by {way}: less is better", shown, "{:.2f} s")
    peer, url = bench.environment("eventstream", *PEER), bench.database()
    migrate = "import tests.benchmarks.eventstream, django.core.management as m\n"
    migrate += "m.call_command('migrate', verbosity=0)"
    subprocess.run(
        [peer / "python", "-c", migrate],
        cwd=ROOT,
        env=clean_environment(DATABASE_URL=url),
        check=True,
    )
    # It keeps a thread for each stream, so it gets a smaller crowd.
    few = count // 10
    ours = wake_ours(bench.node(bench.database()).start(), "stream", few)
    theirs = wake_peer(peer, "eventstream", "/stream/", few, DATABASE_URL=url)
    results = {"Feedsite": ours, "django-eventstream": theirs}
    for name, (took, memory) in results.items():
        say(f"{name}: waking {few:,} by stream", f"{took:.2f} s, {memory:.0f} MB")
    bench.chart.add(
        f"Waking {few:,} streams: less is better",
        {n: it[0] for n, it in results.items()},
        "{:.2f} s",
    )
    for name, node in nodes.items():
        delivery(node, name, count, bench.scaled(400))
        node.stop()
