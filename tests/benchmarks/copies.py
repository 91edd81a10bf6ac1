"""A mirror of 100,000 notes under the default limits, and one webhook's receiver."""

import time

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.benchmarks.bulk import timed
from tests.support.mirrors import rows
from tests.support.receiver import LOOPBACK, Receiver
from tests.support.waiting import eventually


def run(bench):
    # Of the records, 88 in 100 end as published notes.
    count = bench.scaled(114_000)
    file = data.write_export(bench.folder / "records", count)
    for name, url in [("PostgreSQL", bench.database()), ("SQLite", None)]:
        node = bench.node(url, FEEDSITE_RATE_LIMITS="on", **LOOPBACK)
        node.run("import", file)
        data.settle(data.index(node))
        node.start()
        timed(node, name, count, "mirror", f"{node.url}/changes", bench.folder / name, "--once")
        notes = sum(type == "note" for type, _ in rows(bench.folder / name))
        requests = node.log.read_text().count("'/changes' 200")
        say(f"{name}: that mirror", f"{notes:,} notes in {requests} requests")

        with Receiver() as receiver:
            node.webhook("add", "notes", receiver.url, "--from", "start")
            eventually(lambda: receiver.taken)
            before, started = len(receiver.taken), time.perf_counter()
            time.sleep(bench.scaled(10))
            rate = (len(receiver.taken) - before) / (time.perf_counter() - started)
            say(f"{name}: one receiver", f"{rate:,.0f} events/s")
            node.stop()
