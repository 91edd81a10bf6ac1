"""A worker's memory over 90 s of mixed load."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load, describe
from tests.benchmarks.peers import NEVER_REACHED
from tests.support.services import megabytes


def run(bench):
    limits = NEVER_REACHED | {"FEEDSITE_LIMIT_RESOLVES": "999999999/m"}
    node = bench.node(bench.database(), FEEDSITE_RATE_LIMITS="on", **limits).start("--demo")
    data.fill(node, bench.scaled(20_000))
    others = [
        "/notes?topic=posted",
        "/v1/resolve?trust_domain=prod.example.com",
        "/",
        "/openapi.json",
    ]
    others += ["/admin/login/", "/healthz"]
    requests = [
        *data.spread(node, "notes", 100)[:500],
        *data.spread(node, "directory", 500)[:200],
        *data.spread(node, "notes", 50, scoped=True)[:300],
        *data.POST * 300,
        *others * 20,
    ]
    random.Random(1).shuffle(requests)
    mixed = Load(node.url, requests, node.register())
    polls = Load(
        node.url,
        [f"/changes?topic={t}&since=now&wait=1" for t in ("posted", "a", "b", "c")],
        clients=20,
    )
    with ThreadPoolExecutor() as pool:
        for part in range(1, 4):
            waiting = pool.submit(polls.run, bench.scaled(30))
            result = mixed.run(bench.scaled(30))
            rates = f"{describe(result)}, long polls {describe(waiting.result())}"
            say(f"After {part * 30} s", f"{megabytes(*node.workers()):.1f} MB, {rates}")
