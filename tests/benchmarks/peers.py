"""`serve` against Kinto and a stock DRF list, on one PostgreSQL."""

import base64
import json
import random
import sys
from pathlib import Path
from urllib.parse import urlencode

import httpx

from tests.benchmarks import data, kinto
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load, describe
from tests.support.environment import ROOT, clean_environment
from tests.support.services import redis_server, running
from tests.support.waiting import free_port

NEVER_REACHED = {
    f"FEEDSITE_LIMIT_{name}": "999999999/m" for name in ("READS", "DIRECTORY", "NOTES")
}
LIMITER_ON = {"FEEDSITE_RATE_LIMITS": "on", **NEVER_REACHED}
BEHIND_PROXY = {"FEEDSITE_TRUSTED_PROXIES": "127.0.0.1"}


def start_redis(bench):
    return f"redis://127.0.0.1:{bench.stack.enter_context(redis_server(bench.folder))}"


def directory_events(node):
    events, params = [], {"limit": 500}
    while (page := node.get("/v1/changes", **params).json())["events"]:
        events += page["events"]
        params["cursor"] = page["next_cursor"]
    return events


def start_stock(bench, database_url):
    port = free_port()
    command = kinto.granian(Path(sys.executable).parent, "tests.benchmarks.stock:application", port)
    environment = clean_environment(DATABASE_URL=database_url)
    bench.stack.enter_context(running(command, port, cwd=ROOT, env=environment))
    return f"http://127.0.0.1:{port}"


def stock_pages(count, limit):
    places = (f"p={random.randrange(count * 8 // 10 - limit)}".encode() for _ in range(2000))
    return [f"/notes?{urlencode({'cursor': base64.b64encode(p), 'limit': limit})}" for p in places]


def check_size(load, expected):
    """A fast wrong answer must not count."""
    page = httpx.get(load.url + load.requests[0], trust_env=False, timeout=60).json()
    [items] = [value for value in page.values() if isinstance(value, list)]
    assert len(items) == expected, page


def report(bench, case, loads, expected=None):
    for load in loads.values() if expected is not None else ():
        check_size(load, expected)
    results = bench.compare(loads)
    ours = results["PostgreSQL"].rate
    say(case, "")
    for name, result in results.items():
        say(f"  {name}", f"{describe(result):<28} ours is {ours / result.rate:.2f} times that")
    if not case.startswith("Directory"):
        shown = {"Feedsite": ours, "Kinto": results["Kinto"].rate}
        bench.chart.add(f"{case}: answers a second", shown, "{:,.0f}")


def run(bench):
    count, url = bench.scaled(100_000), bench.database()
    main = data.fill(bench.node(url), count).start()
    nodes = {
        "PostgreSQL": main,
        "PostgreSQL, rate limiter on": bench.node(url, **LIMITER_ON).start(),
        "SQLite": data.fill(bench.node(None), count).start(),
    }
    collections = {"notes": main.items(limit=500)[0], "directory": directory_events(main)}
    peer, stock = kinto.start(bench, collections), start_stock(bench, url)

    def ours(requests, **options):
        return {name: Load(node.url, requests(node), **options) for name, node in nodes.items()}

    for feed in collections:
        for limit in (100, 500):
            loads = ours(lambda node, feed=feed, limit=limit: data.spread(node, feed, limit))
            loads["Kinto"] = Load(peer, kinto.spread(feed, count, limit))
            if feed == "notes":
                loads["DRF ModelSerializer"] = Load(stock, stock_pages(count, limit))
            report(bench, f"{feed.title()}, pages of {limit}", loads, limit)

    idle = {"Kinto": Load(peer, [kinto.since("notes", count, 100)], clients=64)}
    polls = ours(data.caught_up, clients=64)
    for name, redis_url in [("10,000 addresses", None), ("and in Redis", start_redis(bench))]:
        node = bench.node(url, **LIMITER_ON, **BEHIND_PROXY, REDIS_URL=redis_url).start()
        requests = data.caught_up(node)
        polls[f"Rate limiter on, {name}"] = Load(node.url, requests, clients=64, addresses=10_000)
    report(bench, "Caught-up polls from 64 connections", polls | idle, 0)

    loads = {name: Load(node.url, data.POST, node.register()) for name, node in nodes.items()}
    posts = Load(peer, [f"{kinto.records('posted')}\t{json.dumps({'data': data.NOTE})}"])
    report(bench, "POST from 8 clients", loads | {"Kinto": posts})
