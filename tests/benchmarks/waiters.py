"""Delivery to a long poll while 2,000 others wait."""

import asyncio
import json
import resource
import statistics
import time

from tests.benchmarks.bench import say, worker_megabytes

WAITERS = 2000


async def ask(node, path):
    """When the whole answer had arrived, and its body. httpx is too slow to measure with."""
    reader, writer = await asyncio.open_connection("127.0.0.1", node.port)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode())
    try:
        answer = await reader.read()
    finally:
        writer.close()
    assert answer.startswith(b"HTTP/1.1 200"), answer
    return time.perf_counter(), json.loads(answer.partition(b"\r\n\r\n")[2])


async def park(node, topics):
    def held():
        return node.log.read_text().count(" waiting ")

    wanted = held() + len(topics)
    paths = [f"/changes?topic={topic}&since=now&wait=50" for topic in topics]
    tasks = [asyncio.create_task(ask(node, path)) for path in paths]
    while held() < wanted:
        await asyncio.sleep(0.05)
    return tasks


async def post(node, auth, topic):
    """When the write was sent, which is before its commit."""
    sent = time.perf_counter()
    await asyncio.to_thread(node.post, auth, topic=topic)
    return sent


def milliseconds(samples):
    cuts = statistics.quantiles(samples, n=100, method="inclusive")
    return f"median {cuts[49] * 1000:.0f} ms, 99th percentile {cuts[98] * 1000:.0f} ms"


async def measure(node, name, rounds):
    auth = node.register()
    others = await park(node, [f"other-{n}" for n in range(WAITERS)])
    deliveries, ordinary = [], []
    for n in range(rounds):
        cursor = (await ask(node, "/changes?topic=mine&since=now"))[1]["next_cursor"]
        reader = asyncio.create_task(ask(node, f"/changes?topic=mine&since={cursor}&wait=50"))
        # Varied, so that writes do not fall in step with the watcher.
        await asyncio.sleep(0.01 + n % 25 / 1000)
        sent = await post(node, auth, "mine")
        arrived, page = await reader
        assert len(page["items"]) == 1
        deliveries.append(arrived - sent)
        started = time.perf_counter()
        ordinary.append((await ask(node, "/changes"))[0] - started)
    assert not any(task.done() for task in others)
    say(f"{name}: write to delivery", milliseconds(deliveries))
    say(f"{name}: an ordinary page meanwhile", milliseconds(ordinary))
    say(f"{name}: the worker's memory", f"{worker_megabytes(node):.0f} MB")
    for task in others:
        task.cancel()

    crowd = await park(node, ["crowd"] * WAITERS)
    sent = await post(node, auth, "crowd")
    answers = await asyncio.gather(*crowd)
    assert all(len(page["items"]) == 1 for _, page in answers)
    say(f"{name}: waking {WAITERS:,} on one scope", f"{max(at for at, _ in answers) - sent:.2f} s")


def run(bench):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (3 * WAITERS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    for name, url in [("PostgreSQL", bench.database()), ("SQLite", None)]:
        node = bench.node(url).start()
        asyncio.run(measure(node, name, bench.scaled(400)))
        node.stop()
